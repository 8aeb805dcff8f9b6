"""`spacecache demo`: the bundled model on a generated room."""

import argparse

from spacecache.scripts.outputs import add_output_arguments, claim_folder

_ROOM, _FRAMES = 202, 45


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser, default="spacecache-demo")


def main(args: argparse.Namespace) -> None:
    from spacecache.runtime.measure.accuracy import Scorer
    from spacecache.runtime.model.loading import load_model
    from spacecache.runtime.segmenter import Segmenter
    from spacecache.runtime.streams.rooms import room_stream
    from spacecache.scripts.labelling import label_stream
    from spacecache.scripts.summary import print_summary

    print("This is a small demo model, trained on generated rooms only. For real scenes, use `run` with --model.")
    model, stream = load_model("demo"), room_stream(_ROOM, _FRAMES)
    scorer = Scorer(model.class_names, stream)
    with claim_folder(args.out, args.overwrite) as out:
        summary = label_stream(Segmenter(model), stream, out, listeners=[scorer.add])
    print_summary(summary, out)
    print(f"  {scorer.all.accuracy:.1f}% of the points got their true label")
