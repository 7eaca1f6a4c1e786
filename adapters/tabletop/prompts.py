"""How the environment words a task."""

WORDINGS = (
    "reach the {} disc",
    "go to the {} disc",
    "touch the {} one",
    "move the pusher to the {} disc",
    "head for {}",
)
