import pytest

from tests import test_docs


@pytest.mark.parametrize("name", test_docs.NEED_PEERS)
def test_examples_run(name):
    test_docs.run(name)
