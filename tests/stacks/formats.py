"""Write images as each ecosystem's own library does."""

import io


def as_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def rows(files, labels, names=("a", "b")):
    import datasets

    label = datasets.ClassLabel(names=list(names)) if names else datasets.Value("int64")
    features = datasets.Features(image=datasets.Image(), label=label)
    return datasets.Dataset.from_dict({"image": list(files), "label": list(labels)}, features)


def write_parquet(path, *columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows(*columns).to_parquet(path)
    return path


def write_shard(path, files, labels, first=0, **more):
    import webdataset

    path.parent.mkdir(parents=True, exist_ok=True)
    with webdataset.TarWriter(str(path), encoder=False) as shard:
        for key, (file, label) in enumerate(zip(files, labels, strict=True), first):
            fields = {"png": file} | ({} if label is None else {"cls": str(label).encode()})
            shard.write({"__key__": f"k{key}", **fields, **more})
    return path
