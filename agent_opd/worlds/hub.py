"""Official data from the Hugging Face hub, fetched on first use and kept in its cache."""

from pathlib import Path

from agent_opd.worlds import InputError


def fetch(repository: str, names: list[str]) -> list[Path]:
    from huggingface_hub import hf_hub_download

    try:
        return [Path(hf_hub_download(repository, name, repo_type="dataset")) for name in names]
    except Exception as error:  # the hub, HTTP and the disk each raise their own kinds
        raise InputError(
            f"cannot fetch the data set {repository} ({type(error).__name__}). Download "
            f"{' and '.join(names)} from its page on the Hugging Face hub, and give their folder "
            "to --data."
        ) from error
