"""A stand-in for the Hugging Face hub, which serves local folders."""

import shutil

from huggingface_hub.utils import filter_repo_objects


def serve(monkeypatch, cache, repositories):
    """`repositories` maps (name, revision) to a folder. Each is downloaded to cache/<the folder's name>."""

    def snapshot_download(name, revision, **patterns):
        source = repositories[name, revision]
        files = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
        for file in filter_repo_objects(files, **patterns):
            target = cache / source.name / file
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, target)
        return cache / source.name

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
