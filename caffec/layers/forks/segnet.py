"""What SegNet and ENet train with: DenseImageData, and a weight for each class in SoftmaxWithLoss."""

from caffec.ir import ops
from caffec.ir.graph import Value
from caffec.layers.base import LayerType, layer_types
from caffec.layers.loss_support import Labels
from caffec.layers.site import LayerSite

_DATA = LayerType("DenseImageData", 0, 2, ("dense_image_data_param", "transform_param"), is_source=True)
layer_types.add(_DATA.name, _DATA, replaceable=True)


def class_weights(site: LayerSite, labels: Labels) -> Value | None:
    """The weight of each position's class, if the layer has any. They do not change what the loss is divided by."""
    param, shape = site.message.loss_param, labels.one_hot.shape
    path, classes = ("loss_param", "class_weighting"), shape[labels.axis]
    if not param.weight_by_label_freqs:
        if param.class_weighting:
            message = "ignores class_weighting, as SegNet does"
            site.warn("ignored-field", message, *path, help="add `weight_by_label_freqs: true`")
        return None
    if len(param.class_weighting) != classes:
        message = f"has {len(param.class_weighting)} values of class_weighting for {classes} classes"
        raise site.error("shape-mismatch", message, *path)
    return labels.pick(ops.broadcast(site.constant(list(param.class_weighting)), shape, [labels.axis]))
