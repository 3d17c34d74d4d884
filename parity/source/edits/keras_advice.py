"""The fix for a Keras port in words, for the findings that `keras_fixes.py` has no edit for."""

from parity.rules.draft import Draft

_ADVICE = {
    "output-logits": "pass torch_logits=True (--torch-logits) to check it so, or leave Keras's last activation out",
    "missing-shortcut": "remove the addition",
    "extra-shortcut": "add the shortcut: layers.Add()([x, out])",
    "extra-layer": "add the layer in Keras",
    "layer-order": "call the layers in PyTorch's order",
    "layer-type": "use the counterpart of {torch}",
    "concatenation-order": "concatenate the parts in PyTorch's order",
    "value-order": "put the axes in PyTorch's order with layers.Permute, before the Reshape or Flatten",
    "attention-head-width": "use a key_dim of embed_dim // num_heads",
    "attention-mask": "use the same mask: use_causal_mask=True, or attention_mask=, where True means attend",
    "padding": 'pad or crop as PyTorch does, in a layer of its own, and use padding="valid"',
    "padding-index": "no Keras setting keeps one row from training: waive it, or multiply that row's output by zero",
    "double-bias": "Keras's layer has one bias: waive it, or freeze the second one in PyTorch",
    "written-weight": "assign the same values to the weight in call(); a constraint would act only after each update",
    "learning-rate": "use learning_rate={torch}",
    "optimizer-type": "use keras.optimizers.{torch}",
    "optimizer-epsilon": "use epsilon={torch}; where the formulas differ, no Keras setting is exact, so waive it",
    "weight-decay": "use weight_decay={torch} for AdamW's decay, or half of it in keras.regularizers.L2 for any other",
    "loss-logits": "give the Keras loss what PyTorch's gets: logits with from_logits=True, or else probabilities",
    "unexplained": "compare the two pieces of code by hand",
    **dict.fromkeys(
        ("weight-layout", "weight-swapped", "weight-not-copied", "weight-value"),
        "copy the weights with parity.copy_weights(torch_model, keras_model)",
    ),
}
# These are about the check itself, or about a PyTorch model that no other could equal.
_EITHER_WAY = frozenset(
    """
    not-compared old-recording parameter-count unused-weight unsaved-buffer dropout-in-evaluation fast-path real-call
    real-backward end-to-end recurrent-batch-first attention-batch-first repeated-ids
    """.split()
)
_MEASURED = ("loss-", "gradient", "optimizer-update", "output-weight")  # their values are results, not settings


def advice(draft: Draft) -> str | None:
    """The fix in words. None where the draft's own words hold whichever side is right."""
    if draft.rule in _EITHER_WAY or not str(draft.fix):
        return None
    if draft.rule in _ADVICE:
        return _ADVICE[draft.rule].format(keras=draft.keras, torch=draft.torch)
    has_values = draft.keras is not None and draft.torch is not None and not draft.rule.startswith(_MEASURED)
    return "make Keras do what PyTorch does here" + f": {draft.torch} in place of {draft.keras}" * has_values
