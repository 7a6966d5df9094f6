"""The Gamma loss with the log link: the Tweedie loss of power 2."""

from proxkit.losses.tweedie import TweedieFamily

LOSS = TweedieFamily(2.0)
