from tests.support.image_fixtures import cache_directory  # noqa: F401
