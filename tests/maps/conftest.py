from tests.support.staging import root, saver  # noqa: F401
