"""LSTM, LSTMUnit and RNN."""

from tests.conformance import Case, Rejects, fixed, literal, normal

SIZE, EXPOSED = "recurrent_param { num_output: 4 }", "recurrent_param { num_output: 4 expose_hidden: true }"
# Three steps of two streams. The first stream carries on from the last pass; the second starts anew twice.
SEQUENCE = [normal(3, 2, 5, scale=0.5), fixed(literal([[1, 0], [1, 1], [1, 0]]))]
STATIC, STATE = normal(2, 3, 2, scale=0.5), normal(1, 2, 4)
CUT_OFF = "as in Caffe, no gradient passes through exposed states"
FORGET_GATE = "Caffe's gradient of the forget gate is the true one only where cont is 0 or 1"


def cases(states):
    exposed = {"tops": 1 + states, "not_smooth": CUT_OFF}
    return [
        Case("plain", SIZE, SEQUENCE, top_shapes=[(3, 2, 4)], reshaped=[(2, 3, 5), (2, 3)]),
        Case("state_carries_over", SIZE, SEQUENCE, passes=3, phase="TEST"),
        Case("one_step_of_images", SIZE, [normal(1, 3, 2, 2), fixed(literal(1, 1, 3))], passes=2),
        Case(
            "cont_is_a_factor",
            SIZE,
            [SEQUENCE[0], fixed(literal([[0.5, 2], [-1, 0.25], [1.5, 0]]))],
            passes=2,
            not_smooth=FORGET_GATE if states == 2 else "",
        ),
        Case("static_input", SIZE, [*SEQUENCE, STATIC]),
        Case("expose_hidden", EXPOSED, [*SEQUENCE, *[STATE] * states], passes=2, **exposed),
        Case("expose_hidden_and_static_input", EXPOSED, [*SEQUENCE, STATIC, *[STATE] * states], **exposed),
        Case(
            "fillers",
            "recurrent_param { num_output: 2 weight_filler { value: 0.25 } bias_filler { value: -0.5 } }",
            SEQUENCE,
            params="fillers",
        ),
        Rejects("no_num_output", "", SEQUENCE, "missing-field"),
        Rejects("indicators_of_another_shape", SIZE, [normal(3, 2, 5), normal(2, 3)], "shape-mismatch"),
        Rejects("static_input_for_other_streams", SIZE, [*SEQUENCE, normal(3, 2)], "shape-mismatch"),
        Rejects("states_not_given", EXPOSED, SEQUENCE, "wrong-bottom-count", tops=1 + states),
        Rejects("states_not_taken", EXPOSED, [*SEQUENCE, *[STATE] * states], "wrong-top-count"),
        Rejects(
            "state_of_another_size",
            EXPOSED,
            [*SEQUENCE, *[normal(1, 2, 3)] * states],
            "shape-mismatch",
            tops=1 + states,
        ),
    ]


UNIT = [normal(1, 3, 4), normal(1, 3, 16)]
MORE_STREAMS = [(1, 4, 2), (1, 4, 8), (1, 4)]

CASES = {
    "LSTM": cases(states=2),
    "RNN": cases(states=1),
    "LSTMUnit": [
        Case("gates_are_i_f_o_g", "", [*UNIT, fixed(literal([[1, 0, 1]]))], tops=2, reshaped=MORE_STREAMS),
        Case(
            "cont_multiplies_the_forget_gate",
            "",
            [*UNIT, fixed(literal([[0.5, 0.25, 2]]))],
            tops=2,
            reshaped=MORE_STREAMS,
            not_smooth=FORGET_GATE,
        ),
        Rejects("three_gates", "", [normal(1, 3, 4), normal(1, 3, 12), normal(1, 3)], "shape-mismatch", tops=2),
        Rejects("two_steps", "", [normal(2, 3, 4), normal(2, 3, 16), normal(2, 3)], "shape-mismatch", tops=2),
    ],
}
