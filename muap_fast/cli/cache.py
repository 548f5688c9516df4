"""The `muap cache` command."""

import argparse

from rich import filesize

from muap_fast.cache.directory import (
    clear_stores,
    get_backbone_cache_directory,
    get_image_cache_directory,
    list_converted_backbones,
    list_stores,
)

SUMMARY = "show or clear the cache of embeddings and converted backbones"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete them; later runs recompute them")


def run_command(arguments: argparse.Namespace) -> None:
    backbone_paths = list_converted_backbones()
    backbone_size = filesize.decimal(sum(path.stat().st_size for path in backbone_paths))
    if arguments.clear:
        print(f"Cleared {get_image_cache_directory()}: {filesize.decimal(clear_stores())} freed")
        for path in backbone_paths:
            path.unlink(missing_ok=True)
        if backbone_paths:
            print(f"Cleared {get_backbone_cache_directory()}: {backbone_size} freed")
        return
    stores = list_stores()
    total_size = filesize.decimal(sum(store.size_bytes for store in stores)) if stores else "empty"
    print(f"Image cache in {get_image_cache_directory()}: {total_size}")
    for store in stores:
        unit = "entries" if "holds" in store.settings else "images"
        print(f"  {store.directory.name}: {store.entry_count:,} {unit}, {filesize.decimal(store.size_bytes)}")
        print("    " + "; ".join(f"{name} {value}" for name, value in store.settings.items()))
    if backbone_paths:
        print(f"Converted backbones in {get_backbone_cache_directory()}: {len(backbone_paths)}, {backbone_size}")
