"""Every number that decides between pairings, and every limit on the search for one.

A pairing has *trouble* for each thing that does not fit, and the pairing with the least is kept. *Doubt* is
less than one unit of trouble, and decides between pairings that fit equally well. None of these numbers
decides a verdict: whether paired values agree is for the rounding floor to say.
"""

# Trouble, for one Keras step.
OTHER_RESULT = 1  # it has a counterpart that computes something else; also for each bias or scale that one side lacks
OTHER_LAYER = 2  # its counterpart has other sizes, or weights that another layer uses too
NO_COUNTERPART = 3

# Doubt, for one Keras step.
OTHER_ACTIVATION = 0.25  # what follows the step on the two sides is plainly different
NEAR_ACTIVATION = 0.1  # it is alike but not equal, as the two GELUs are
NOT_PREFERRED = 0.3  # the caller prefers another binding, which counts for more than what follows
WRONG_INPUT = 0.1  # times the share of the step's input channels, or positions, that the counterpart does not get
NO_DOUBT = 1e-6  # sums of doubt that are closer than this are equal

# Relative distances.
SAME = 1e-3  # below this, a PyTorch value is recognised as a Keras tensor
SAME_IN_HALF_PRECISION = 0.03
SAME_IN_SAMPLES = 10  # times `SAME`: a few samples only have to rule a value out
NEAR_ZERO = 1e-6  # an absolute distance: below this, single values are equal however small they are
EXACT = 1e-5  # below this, two activations are the same function
COPIED = 1e-2  # below this, a PyTorch tensor counts as holding a Keras weight already
RIVAL_HANDICAP = 2  # among bindings that all fail, the likeliest yields only to one that is this much nearer

MASKED = 1e8  # a score this far below zero has had a mask added to it

# A wrong value is given another layout than the usual one only if its correlation is higher by both of these.
LEAST_LIKENESS = 0.25
CHANCE_LIKENESS = 4  # divided by the root of the number of values, which is about what chance gives
SURE_LIKENESS = 0.6  # where the usual layout does not fit; a shifted image and its transpose share a diagonal

# Limits on the work.
SAMPLES = 96  # values that are compared before a whole array is
FEEDS = 8  # ways to lay the inputs out
PERMUTED_RANK = 5  # with more axes, only the usual orders of them are tried
FLATTEN_ORDERS = 8  # orders of a flattened axis
LOOSE_BINDINGS = 24  # ways to link the weights of one custom layer
PLACES = 8  # places for one weight, where the two sides cut their weights differently
PLACES_OF_THE_REST = 3  # with each of those, places for the step's other weights
SIBLINGS_IN_ANY_ORDER = 3  # more layers that play one part are taken to be in the same order on both sides
NORM_LAYOUTS = 4  # axis orders of a norm's weights, where it has several axes
FORCED_BINDINGS = 24  # bindings that are tried on Keras's input when none agrees
TIES = 8  # earlier choices that are reconsidered after a failure
RETRIES = 48  # changes to those choices, for one failure
RETRIES_OF_GUESSES = 120  # further changes where bare weights tie: enough for every order of five
STEPS_TAKEN_AGAIN = 2000  # in one whole search
STEPS_TAKEN_AGAIN_EACH = 8  # and this many more for each step of the model
OPERATIONS_RUN = 30_000  # the same for PyTorch's operations, since one step of a cell can set off a whole loop
OPERATIONS_RUN_EACH = 10  # and this many more for each operation of the graph
