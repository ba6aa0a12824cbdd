"""SSD's layers for training and scoring."""

EXEMPT = dict.fromkeys(
    ["AnnotatedData", "DetectionEvaluate", "MultiBoxLoss"],
    "runs on the host whatever the engine, and is held to the SSD fork's own results in tests/ssd",
)
