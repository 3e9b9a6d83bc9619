"""What is public has to be kept for good, so nothing becomes public by accident."""

import dataclasses
import inspect
import pickle
import pkgutil

import pytest

import bucketline
import bucketline.integrations
from bucketline._cli import make_parser
from bucketline._hook.report.fields import GroupReport

ERRORS = {"Error", "PeerError", "MismatchError", "CollectiveTimeout"}
COLLECTIVES = {
    *("all_reduce", "broadcast", "reduce", "reduce_scatter", "all_gather", "barrier"),
    *("send", "recv", "gather", "scatter", "all_to_all"),
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def modules_of(package):
    return public(module.name for module in pkgutil.iter_modules(package.__path__))


def test_modules_and_names():
    assert modules_of(bucketline) == {"integrations"}
    assert modules_of(bucketline.integrations) == {"lightning", "transformers"}
    assert public(vars(bucketline)) <= {*bucketline.__all__, "integrations"}
    hook = {"wrap", "attach", "state_of", "HookState", "comm_hook"}
    assert set(bucketline.__all__) == {"Communicator", "record_trace", *hook, *ERRORS}


def test_methods_and_fields():
    assert public(dir(bucketline.Communicator)) == {*COLLECTIVES, "rank", "world_size", "close"}
    state = bucketline.HookState()
    assert public(dir(state)) == {
        *("report", "save_profile", "save_timeline"),
        *("state_dict", "load_state_dict", "flush", "close"),
    }
    assert public(dir(state.report())) == {
        *("steps", "plan", "groups", "predicted_step_ms", "measured_step_ms", "exposed_ms"),
        *("collectives_per_step", "bytes_per_step", "bottleneck", "step_ms_with", "slow_ranks"),
        "wire_bytes_per_step",
    }
    assert dataclasses.asdict(state.report()).keys() == public(dir(state.report()))
    fields = {field.name for field in dataclasses.fields(GroupReport)}
    assert fields == {"parameters", "bytes", "lane", "algorithm"}


def test_options_are_keyword_only():
    methods = [getattr(bucketline.Communicator, name) for name in COLLECTIVES]
    functions = [bucketline.wrap, bucketline.attach, bucketline.HookState, bucketline.Communicator]
    positional = {
        parameter.name
        for function in (*methods, *functions)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    }
    assert positional == {
        *("self", "tensors", "output", "input", "module", "ddp", "process_group"),
        *("dst", "src", "tag", "root", "input_sizes", "output_sizes"),
    }


def test_a_flag_cannot_be_abbreviated(capsys):
    """Or a new flag could break a script that relied on a prefix."""
    with pytest.raises(SystemExit):
        make_parser().parse_args(["info", "--js"])
    assert "unrecognized arguments: --js" in capsys.readouterr().err


@pytest.mark.parametrize("name", sorted(ERRORS))
def test_an_error_is_pickled_by_its_public_name(name):
    data = pickle.dumps(getattr(bucketline, name)("rank 3 died", [3]))
    error = pickle.loads(data)
    assert (type(error).__name__, str(error), error.ranks) == (name, "rank 3 died", (3,))
    assert b"bucketline._" not in data
