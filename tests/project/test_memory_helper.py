"""The tests' measure of memory does not depend on the tests that ran before."""

import torch
from support import memory


def test_the_release_of_an_older_tensor_is_not_counted():
    older = []
    assert memory(lambda: older.append(torch.empty(100))) == (400, 400, 400)

    def replace():
        older.clear()
        torch.empty(10)

    assert memory(replace) == (40, 40, 0)
