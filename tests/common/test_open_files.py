import subprocess
import sys

SCRIPT = """
import resource
from feedline.common.open_files import raise_open_file_limit
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200))
for desired_limit in (32, 100, 1000):
    print(raise_open_file_limit(desired_limit), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


def test_soft_limit_is_raised_up_to_the_hard_limit_and_never_lowered():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert output.splitlines() == ["32 64", "100 100", "200 200"]
