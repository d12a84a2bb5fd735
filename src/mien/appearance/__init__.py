"""Person-specific appearance models: learning, eigentracking, coding and animation.

The method is section 5 of De la Torre and Black's Robust Parameterized Component Analysis (2003).
"""

from mien.appearance.avatar import animate as animate
from mien.appearance.clips import Clip as Clip
from mien.appearance.clips import decode as decode
from mien.appearance.clips import encode as encode
from mien.appearance.learning import learn as learn
from mien.appearance.model import Model as Model
from mien.appearance.model import Settings as Settings
from mien.appearance.packets import Decoder as Decoder
from mien.appearance.packets import Encoder as Encoder
from mien.appearance.packets import Stream as Stream
from mien.appearance.rendering import Painter as Painter
from mien.appearance.rendering import mode_sheet as mode_sheet
from mien.appearance.stabilization import stabilize as stabilize
from mien.appearance.stabilization import steadying_transforms as steadying_transforms
from mien.appearance.tracking import Reading as Reading
from mien.appearance.tracking import eigentrack as eigentrack
from mien.appearance.tracking import follower as follower
from mien.appearance.tracking import write_table as write_table
from mien.identity.people import Choice as Choice
from mien.subspace.color_fitting import Fit as Fit
from mien.subspace.solver import Parameters as Parameters
