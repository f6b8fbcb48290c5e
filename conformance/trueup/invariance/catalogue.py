"""Every property that a search can run and a reproducer can name."""

from types import MappingProxyType

from trueup.invariance import properties
from trueup.invariance.handover import HANDOVERS
from trueup.invariance.splitting import SPLIT_PREFILL

PROPERTIES = MappingProxyType({**properties.PROPERTIES, "split-prefill": SPLIT_PREFILL, **HANDOVERS})
