"""The embedded live target: a process for each worker, a real clock, and handoffs over loopback TCP.

frontend ── journal, watchdog         in the calling process
   ├ injector ── relay                faults: on the wire, and kills
   │  control (a socket pair)         processes asks forkserver for each worker
worker ── wire (TCP) ── worker        sockets and timers come from loop
   ├ rendezvous, source, destination  the sessions of a handoff: no socket
   ├ faulty_halves                    the same, for a handoff that a fault names
   └ passes                           the schedulers on a clock: no socket
"""
