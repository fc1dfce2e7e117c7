"""Telling the user, once, that a long run would be shorter in int8."""

import warnings

LONG_SECONDS = 300
#: A pace is not judged from less.
TRIAL_SECONDS = 10


class Pace:
    """The time that the tower takes for each image of a run. An image from the cache takes none."""

    has_advised = False  # in this process

    def __init__(self) -> None:
        self.seconds, self.images, self.is_warm = 0.0, 0, False

    def note(self, seconds: float, images: int, remaining: int) -> None:
        if not self.is_warm:  # the first batch through the tower may include its conversion
            self.is_warm = seconds > 0
            return
        self.seconds, self.images = self.seconds + seconds, self.images + images
        expected = self.seconds * (1 + remaining / self.images)
        if self.seconds >= TRIAL_SECONDS and expected > LONG_SECONDS and not Pace.has_advised:
            Pace.has_advised = True
            warnings.warn(
                f"At this pace, encoding the images takes {expected / 60:.0f} minutes or more. On this CPU "
                "`--dtype int8` is faster and nearly as accurate; it needs `pip install 'peft-empl[int8]'`.",
                stacklevel=2,
            )
