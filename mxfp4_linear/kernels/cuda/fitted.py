"""The weights of cost.py's terms, in nanoseconds, for each family of plans.

benchmarks/fit_cuda_costs.py fits them to an H200, and writes fitted.json.
"""

import json
from importlib import resources
from typing import NamedTuple


class Costs(NamedTuple):
    launch: float
    megabyte: float
    wave: float
    warp_step: float
    tile_decode: float
    tile_token_issue: float
    tile_token_product: float
    round_latency: float
    tile_latency: float
    token_latency: float
    load_latency: float
    l2_kilobyte: float
    whole_sm: float
    input_block: float
    transformed_block: float
    transform_pass: float
    prepare: float
    restart: float
    warp: float
    cluster: float
    cluster_start: float
    cluster_warp: float
    cluster_of_three: float
    remote_sum: float
    local_sum: float
    prepared_megabyte: float


FILE = resources.files(__package__) / "fitted.json"
COSTS = {family: Costs(**weights) for family, weights in json.loads(FILE.read_text()).items()}
