from tests.support.image_fixtures import cache_directory, prefetch_mode  # noqa: F401
