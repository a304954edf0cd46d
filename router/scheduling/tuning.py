"""Every tuned constant of the scheduler. What depends on the hardware or on the traffic is learnt instead."""

# Admit
AIM = 0.9  # the share of a target or of the KV cache to plan for; the rest is for what cannot be foreseen
PACE = 0.95  # the share of the token target that a worker's predicted time per token may reach
BACKLOG = 0.25  # in first-token targets: a worker with more prefill than this to do is given no more
RECENT_S = 2.5  # the time over which a worker's share of prefill is averaged
OVERLOAD = 2.0  # in first-token targets: how much engine time small batches may waste while requests are late

# Order
LEAST_WORK = 20.0  # seconds further back in the queue, for each second of an engine's or a slot's time
TURN_TOKENS = 4096  # tenants whose use differs by less count as level
OUTPUT_WEIGHT = 2  # of a token made, against a prompt token, in a tenant's use

# Place and wait
COPY = 10.0  # a prefill or a load that another worker would be spared, against an equal delay
EVICTION = 3.0  # the same, for the time to bring back what is evicted
SHARERS = 6  # running requests that share a prefix or an adapter, at which a copy of it costs half as much
STRAIN = 8.0  # how much dearer a delay is on a worker at the token target
SLOT_PRICE = 40.0  # a second of a slot when all are taken, against a second of one request's time
WAIT = 1.0  # seconds to wait for a warm worker, for each second that this saves every request on a worker

# Hold
KEEP = 3.0  # an idle context is protected for this many times as long as it would take to recompute
THRASH = 0.1  # what a request may evict of it, as a share of its first-token target and of what its own context saves
HOLD = 100.0  # the most seconds that a request is held, for each second of recomputing that it would cause

# Preempt
SHORTEST_PAUSE = 0.2  # this and the next: shares of `pause_s`
LONGEST_PAUSE = 0.8
RESUME_S = 0.17  # the slot time that it costs to stop one answer and start it again
GATHER = 0.4  # in first-token targets: with this much time left, a request stops waiting for its paused adapter
DUTY = 0.5  # the share of a worker's slot time that its adapters may need just to keep to the token target

# Estimates
MEMORY = 100  # samples
NOISE = 0.2  # the relative error of one timing
HISTORY = 8  # prompts are remembered until this many times the workers' KV cache has passed
HOST_COPY = 0.05  # the time to bring tokens back from host memory, over the time to recompute them
SEQUENCE_TOKENS = 200  # a sequence in the batch slows a step like this much more context
FEWEST_STEPS = 16  # tokens come in bursts, so a shorter answer says little about a step

# The cost of scheduling
LOOKS = 96  # at a worker for a request, in one pass
TICK_S = 0.02  # while any request waits or is paused, there is a pass this often even if nothing happens
