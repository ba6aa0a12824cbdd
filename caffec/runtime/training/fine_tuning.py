"""The weights that a solver's nets start from."""

from collections.abc import Sequence

from caffec.diagnostics import warn
from caffec.log import logger
from caffec.runtime import loading
from caffec.runtime.loading import WeightsFile
from caffec.runtime.net import Net


def load_initial_weights(train_net: Net, test_nets: Sequence[Net], files: Sequence[WeightsFile]) -> None:
    """Warns of each layer of a test net that neither a file nor the train net gives weights to."""
    for file in files:
        logger.info("Finetuning from %s", file.name)
    if files:
        loading.assign_weights(train_net, files)
    for net in test_nets:
        filled = set(loading.pair_params(net.info, train_net.info))
        for file in files:
            for param, array in loading.match_weights(net.info, file).items():
                net.weights.assign(param, array)
                filled.add(param)
        for layer in dict.fromkeys(param.owner for param in net.info.params if param not in filled):
            message = "has weights but is not in the train net, so it is tested with its initial ones"
            warn(layer.problem("untrained-layer", message, help="give it the name that it has in the train net"))
