"""Migration of model format 1, a skops dump of the estimator, to plain states of version 1.

The class names, attribute names and constants here are those of release 0.2.0.
"""

import io
import itertools
import json
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from skimpute.io.models._third_party import load_third_party
from skimpute.utils import TYPE_KEY, State, build_state, check_fits_memory, map_children, to_dense

#: The first member of a list that stands for one of skimpute's objects; its class name and its
#: attributes follow.
_MARKER = "__skimpute_object__"
#: By class name: the identifier, the attributes that are dropped, and the constants that are added.
_CLASSES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "TsImputer": ("tsimputer", "", {}),
    "CPARIImputer": ("cpari_imputer", "", {}),
    "StackingDenoiser": ("stacking_denoiser", "", {}),
    "TransformerAdapter": ("transformer_adapter", "", {}),
    "LogNormalizer": ("log_normalizer", "", {}),
    "PCAProjection": ("pca_projection", "", {}),
    "PearsonEmbedding": ("pearson_embedding", "", {}),
    "CompressedEmbedding": ("compressed_embedding", "training_points", {}),
    "CoarseGroups": ("coarse_groups", "", {}),
    "Partition": ("tissue_router", "", {}),
    "PassthroughPartitioner": ("passthrough_partitioner", "", {}),
    "PassthroughDetector": ("passthrough_detector", "", {}),
    "PassthroughSmoother": ("passthrough_smoother", "", {}),
    "JaccardPartitioner": ("jaccard_partitioner", "set_size_", {}),
    "UMAPPartitioner": ("umap_partitioner", "", {"_target_sum": 1e6}),
    "FuzzyConsensusPartitioner": ("fuzzy_consensus_partitioner", "", {"_target_sum": 1e3}),
    "Consensus": ("consensus", "singular_values cophenetic_correlation", {}),
    "ClustererAdapter": ("clusterer_adapter", "", {}),
    "LouvainClusterer": ("louvain_clusterer", "", {}),
    "NeighborVote": ("neighbor_vote", "", {"n_neighbors": 5}),
    "MedianDropoutDetector": ("median_detector", "", {}),
    "ZINBDropoutDetector": ("zinb_detector", "", {}),
    "IDWSmoother": ("idw_smoother", "", {}),
    "BlockAutoencoder": ("block_autoencoder", "", {}),
    "GeneInputEncoder": ("gene_input_encoder", "", {}),
    "PCAInputEncoder": ("pca_input_encoder", "", {}),
    "CorrelatedCells": ("correlated_cells", "", {}),
    "PooledProfile": ("pooled_profile", "", {}),
    "GroupProfile": ("group_profile", "", {}),
    "OwnCounts": ("own_counts", "", {}),
    "SmootherCandidate": ("smoother_candidate", "", {}),
    "LinearLowRank": ("linear_low_rank", "", {"_depth_scale": 0.3}),
    # Each training cell becomes a metacell, and distance does not enter its weight.
    "NeighborPool": ("neighbor_pool", "", {"_precision": 0.0, "_half_weight_rank": 10}),
    "PoissonLowRank": (
        "poisson_low_rank",
        "_loadings",
        {
            "_precision": 0.0,
            "_n_metacells": 15,
            "_loading_precision": 8.0,
            "_loading_prior": 3.0,
            "_n_transform_rounds": 3,
        },
    ),
}
_ADDED_PARAMETERS: dict[str, dict[str, Any]] = {
    "TsImputer": {"min_neighbor_fraction": 0.0},
    "CPARIImputer": {"min_neighbor_fraction": 0.0},
    "StackingDenoiser": {"keep_zeros": True},
}
#: The classes that are not estimators, and so have no parameters.
_PLAIN_CLASSES = (
    "PCAProjection PearsonEmbedding CompressedEmbedding CoarseGroups Partition Consensus "
    "NeighborVote GeneInputEncoder PCAInputEncoder CorrelatedCells"
).split()


def _replace_classes(node: Any, identifiers: Iterator[int]) -> Any:
    """Return a node of skops's schema with marked lists in place of skimpute's objects."""
    if isinstance(node, list):
        return [_replace_classes(member, identifiers) for member in node]
    if not isinstance(node, dict):
        return node
    # Metadata requests refer back to their estimator, and are not part of a model.
    node = {
        key: _replace_classes(member, identifiers)
        for key, member in node.items()
        if key != "_metadata_request"
    }
    if not str(node.get("__module__")).startswith("skimpute.") or node["__loader__"] not in (
        "ObjectNode",
        "TupleNode",
    ):
        return node
    builtin = {"__module__": "builtins"}
    labels = [
        builtin
        | {
            "__class__": "str",
            "__loader__": "JsonNode",
            "content": json.dumps(text),
            "is_json": True,
            "__id__": next(identifiers),
        }
        for text in (_MARKER, node["__class__"])
    ]
    content = node.get("content", [])
    return (
        node
        | builtin
        | {
            "__class__": "list",
            "__loader__": "ListNode",
            "content": labels + (content if isinstance(content, list) else [content]),
        }
    )


def _parse_payload(payload: bytes, trusted: Sequence[str | type]) -> Any:
    with (
        zipfile.ZipFile(io.BytesIO(payload)) as source,
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as target,
    ):
        check_fits_memory(1, sum(entry.file_size for entry in source.infolist()), bytes_per_value=3)
        for name in source.namelist():
            data = source.read(name)
            if name == "schema.json":
                data = json.dumps(
                    _replace_classes(json.loads(data), itertools.count(-1, -1))
                ).encode()
            target.writestr(name, data)
    return load_third_party(buffer.getvalue(), trusted)


def _is_marked(value: Any) -> bool:
    return (
        type(value) is list and len(value) > 1 and isinstance(value[0], str) and value[0] == _MARKER
    )


def _get_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of a marked list, or of a user's subclass, for editing."""
    return (value[2] if len(value) > 2 else {}) if _is_marked(value) else vars(value)


def _get_class_name(value: Any) -> str | None:
    """Return the class of a marked list, or skimpute's nearest base class of any other object."""
    if _is_marked(value):
        return str(value[1])
    bases = (cls for cls in type(value).__mro__ if cls.__module__.startswith("skimpute."))
    return next((cls.__name__ for cls in bases if cls.__name__ in _CLASSES), None)


def _convert(value: Any) -> Any:
    """Return the plain state of a component, or of a container of components."""
    if (name := _get_class_name(value)) is None:
        return map_children(value, _convert)
    identifier, dropped, constants = _CLASSES[name]
    if not _is_marked(value):
        vars(value).update(constants)
        return map_children(value, _convert)
    attributes = {
        key: _convert(member)
        for key, member in _get_attributes(value).items()
        if key not in dropped.split() and not key.startswith("_sklearn")
    }
    params = {
        key: member
        for key, member in attributes.items()
        if key == key.strip("_") and name not in _PLAIN_CLASSES
    }
    params |= _ADDED_PARAMETERS.get(name, {})
    fields = {
        key.strip("_"): member
        for key, member in (attributes | constants).items()
        if key not in params
    }
    return {TYPE_KEY: identifier, "version": 1, "params": params, "fields": fields}


def _convert_state_model(value: Any) -> State:
    old = _get_attributes(value)
    index = build_state("neighbor_index", points=old["points"], hashes=old["hashes"])
    for candidate in old["candidates"].values():
        name, attributes = _get_class_name(candidate), _get_attributes(candidate)
        if name in ("NeighborPool", "PoissonLowRank"):
            attributes["_index"] = index
        if name == "NeighborPool":
            attributes["counts_"] = to_dense(attributes["counts_"])
    weights, _, tiers, _ = old["mixing"][2:]
    return build_state(
        "state_model",
        **_convert(
            {key: old[key] for key in ("embedding", "coarse_groups", "candidates", "centroids")}
        ),
        cell_index=index,
        n_cell_neighbors=old["n_neighbors"],
        weights=weights,
        tiers=tiers,
        calibration=None,
    )


def _convert_denoiser(old: dict[str, Any]) -> dict[str, Any]:
    router, parts = old["_model"][2:]
    tissues = []
    for (
        _,
        _,
        profile,
        genes,
        state_model,
        parameters,
        shapes,
        rescale,
        first_group,
        first_cluster,
    ) in parts:
        names = ("is_structured", "shape", "count_weight", "off_level")
        tissues.append(
            build_state(
                "tissue_model",
                profile=profile,
                genes=genes,
                state_model=state_model and _convert_state_model(state_model),
                parameters=[
                    build_state("gene_parameters", **dict(zip(names, tier[2:], strict=True)))
                    for tier in parameters
                ],
                uncertainty_shapes=shapes,
                rescale=rescale,
                first_group=first_group,
                first_cluster=first_cluster,
                misfit=None,
            )
        )
    # These were stored for the output genes only.
    by_gene = np.full((len(old["weights_"]) + 1, old["n_features_in_"]), np.nan)
    by_gene[:, old["genes_"]] = [old["gene_gain_"], *old["weights_"].values()]
    return {
        "router": _convert(router),
        "tissues": tissues,
        "largest_part": int(
            np.argmax([len(_get_attributes(part[4])["points"]) if part[4] else 0 for part in parts])
        ),
        "qvalues": old["_qvalues"],
        "call_levels": np.full(old["n_features_in_"], np.inf, np.float32),
        "candidate_names": list(old["weights_"]),
        "weights": by_gene[1:],
        "gain": old["gain_"],
        "gene_gain": by_gene[0],
        "verdict": old["verdict_"],
        "spike": (3.0, 4.0),
        "is_subset": old["genes"] is not None,
        "target_sum": old["target_sum"],
        "sample_seed": old["_sample_seed"],
    }


def _convert_stages(old: dict[str, Any]) -> State | None:
    if "partitioner_" not in old:
        return None
    detection = build_state(
        "detection",
        partitioner=_convert(old["partitioner_"]),
        detectors=_convert(old["detectors_"]),
        expressed=old["_expressed"],
    )
    shared = {"detection": detection, "smoothers": _convert(old["smoothers_"])}
    if "repartitioner_" in old:
        return build_state(
            "tsimpute_stages",
            **shared,
            repartitioner=_convert(old["repartitioner_"]),
            target_sum=1e6,
        )
    return build_state(
        "cpari_stages",
        **shared,
        dropout_rates=old["dropout_rates_"],
        gene_means=old["_gene_means"],
        correlated=_convert(old["_correlated"]),
        min_dropout_rate=0.2 if old["discount"] == "auto" else np.inf,
        decisive_odds=9,
        target_sum=1e4,
    )


def read_format_1(
    payload: bytes, gene_names: list[str] | None, trusted: Sequence[str | type]
) -> State:
    """Return the states of the estimator and of its model."""
    estimator = _parse_payload(payload, trusted)
    attributes = _get_attributes(estimator)
    old, factors = dict(attributes), _get_attributes(attributes["_batch_factors"])
    for key in [key for key in attributes if key != key.strip("_")]:
        del attributes[key]
    terms = [
        build_state(
            "factor_term",
            column=column,
            cluster_map=factors["cluster_map"],
            genes=genes,
            values=values,
        )
        for column, genes, values in factors["terms"]
    ]
    identifier, fields = (
        "transformer_model",
        {"steps": _convert(old.get("steps_")), "sparse_input": old.get("sparse_input")},
    )
    if "_model" in old:
        identifier, fields = "denoiser_model", _convert_denoiser(old)
    elif "idle_reason_" in old:
        identifier, fields = (
            "imputer_model",
            {"stages": _convert_stages(old), "guard": None, "idle_reason": old["idle_reason_"]},
        )
    model = build_state(
        identifier,
        **fields,
        n_features=old["n_features_in_"],
        genes=old["genes_"],
        n_cells=len(old["labels_"]),
        cluster_sums=_get_attributes(old["_profiles"])["sums"],
        count_type=old["_count_type"],
        training_cells=build_state(
            "training_cells",
            indices=old["sample_indices_"],
            hashes=old["_sample_hashes"],
            labels=old["labels_"],
        ),
        gene_names=tuple(np.array(names, str) for names in [gene_names, *old["_gene_aliases"]])
        if gene_names
        else (),
        batch_factors=build_state("batch_factors", levels=old["batch_levels_"], terms=terms),
    )
    return {
        "estimator": _convert(estimator),
        "model": model,
        "output": old.get("_sklearn_output_config", {}).get("transform"),
    }
