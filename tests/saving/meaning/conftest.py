from tests.support.places import lab  # noqa: F401
from tests.support.staging import root, saver  # noqa: F401
