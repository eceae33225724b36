"""What hosted models are asked in the frontier evaluation."""

_ACT = (
    "Choose your next move from what you have been told. Prefer a move that teaches you the most, except on the "
    "last step, where only the likeliest winner counts. {action_format}"
)
_ACT_AGAIN = "Choose your next move, in the same format."
_THINK = " Before that, reason briefly inside <think></think>."
_UPDATE = "Fold this exchange into your belief about the hidden answer. Keep all that later moves will need."
_ALONE = " The history will be hidden when you choose your next move: you will see this belief instead."
_BELIEF = "Your current belief:\n<belief>{belief}</belief>"


def frontier_prompts(model: str, mode: str, belief_words: int | None) -> dict[str, str]:
    """Models that call themselves "instruct" do not reason unless they are asked to."""
    think = _THINK if "instruct" in model.lower() else ""
    act = _ACT + think
    believe = _UPDATE + (_ALONE if mode == "abbel" else "") + " Write the new belief inside <belief></belief>."
    believe += f" Use at most {belief_words} words." if belief_words else ""
    return {
        "first_action": "{task}\n\n{hint}\n\n" + act,
        "action": "\n\n".join(["{task}", _BELIEF, "{recent}", "{hint}", act]),
        "chat_action": "\n\n".join(["{observation}", _BELIEF, "{hint}", _ACT_AGAIN + think]),
        "belief": "\n\n".join(["{task}", _BELIEF, "{recent}", believe]),
        "chat_belief": "{observation}\n\n{belief_rules}\n\nUpdate your belief, inside <belief></belief>.",
        "belief_rules": believe,
    }
