"""Training over the backend ends with the parameters that it ends with over Gloo."""

import backend_training
import pytest
from backend_training import compiled_collectives, compiled_tensor_parallelism
from beside_gloo import Comparison, scenarios_of

SCENARIOS = scenarios_of(backend_training)
COMPILED = {"collectives": compiled_collectives, "tensor parallelism": compiled_tensor_parallelism}


# Two summands give the same bits in either order. More ranks may round differently than Gloo's.
@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def comparison(request, tmp_path_factory):
    tolerance = 0 if request.param == 2 else 1e-3
    return Comparison(request.param, SCENARIOS, tmp_path_factory.mktemp("saved")), tolerance


@pytest.mark.parametrize("name", SCENARIOS)
def test_training_gives_gloos_parameters(comparison, name):
    results, tolerance = comparison
    results.check(name, rtol=0, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_graphs_give_gloos_results(compiler):
    results = Comparison(2, COMPILED, compiler)
    for name in COMPILED:
        results.check(name, rtol=0, atol=0)
