from trueup.faults.attention.addressing import *  # noqa: F403
from trueup.faults.attention.arithmetic import *  # noqa: F403
from trueup.faults.attention.bidirectional import *  # noqa: F403
from trueup.faults.attention.history import *  # noqa: F403
from trueup.faults.attention.honest_kernels import *  # noqa: F403
from trueup.faults.attention.masks import *  # noqa: F403
from trueup.faults.attention.options import *  # noqa: F403
