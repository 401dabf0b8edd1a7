"""The embedded live target: a process for each worker, a real clock, and handoffs over loopback TCP.

frontend ── dispatch, journal         in the calling process
   ├ relay                            faults on the wire
   ├ fleet ── forkserver              starts and kills the workers
   │  control (a socket pair)
worker ── wire (TCP) ── worker        sockets and timers come from io_loop
   ├ rendezvous, session              the two sides of a handoff: no socket
   ├ faults                           the same, for a handoff that a fault names
   └ passes                           the schedulers on a clock: no socket
"""
