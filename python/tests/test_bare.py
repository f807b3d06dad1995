"""In a venv that has only the wheel."""

import importlib.resources
import importlib.util
import re

from lab import run

import gpudibs

TOOLS = ["hydra", "omegaconf", "submitit", "snakemake"]


def test_the_executor_works_and_tries_to_import_none_of_them():
    assert not any(map(importlib.util.find_spec, TOOLS))
    script = """
        import sys
        class Spy:
            def find_spec(self, name, *_):
                print("imports", name)
        sys.meta_path.insert(0, Spy())
        import gpudibs
        with gpudibs.Executor() as executor:
            print("result", executor.submit(lambda: 6 * 7).result())
    """
    output = run(script)
    assert "result 42" in output and "imports cloudpickle" in output
    assert not re.findall(f"imports ({'|'.join(TOOLS)})", output)


def test_the_package_says_that_it_is_typed():
    assert importlib.resources.files(gpudibs).joinpath("py.typed").is_file()
