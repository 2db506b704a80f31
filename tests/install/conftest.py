from tests.deploy.conftest import bare_world, offline_world, world  # noqa: F401
