"""Fetches a preset's published weights into the Hugging Face cache."""

import logging
from pathlib import Path

from spacecache.engines.errors import InputError
from spacecache.runtime.model.presets import Preset

logger = logging.getLogger(__name__)


def download(preset: Preset) -> list[Path]:
    """The preset's files on disk. Files that are already in the cache cost no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name, repository = preset.spec.name, preset.repository
    if repository is None:
        raise InputError(f"{name} has no published weights. Pass your own: --model FOLDER --preset {name}.")
    paths = []
    for file in preset.files:
        path = try_to_load_from_cache(repository, file)
        if not isinstance(path, str):
            logger.info("Downloading %s from %s. Licence: %s.", file, repository, preset.licence)
            try:
                path = hf_hub_download(repository, file)
            except Exception as error:  # The types depend on the release's HTTP library.
                raise InputError(_advice(preset, error)) from error
        paths.append(Path(path))
    return paths


def _advice(preset: Preset, error: Exception) -> str:
    # The library turns a refusal, a server's fault and a missing network into the same words; the cause has the truth.
    cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"Could not download {preset.spec.name}: {cause}\n"
        f"On a machine that reaches Hugging Face, run\n"
        f"    hf download {preset.repository} {' '.join(preset.files)} --local-dir FOLDER\n"
        f"then copy FOLDER here and pass --model FOLDER --preset {preset.spec.name}. "
        f"If the repository asks for a login, set HF_TOKEN. `--model demo` needs no download."
    )
