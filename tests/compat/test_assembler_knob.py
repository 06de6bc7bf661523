import headrace as triton


def test_the_assemblers_version_has_the_two_numbers_that_callers_compare():
    major, minor = map(int, triton.knobs.nvidia.ptxas.version.split("."))
    assert (major, minor) >= (12, 0)
