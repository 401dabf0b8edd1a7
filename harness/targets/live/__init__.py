"""The embedded live target: a process for each worker, a real clock, and handoffs over loopback TCP.

frontend ── router                             in the calling process, as one of two kinds:
   ├ proxy ── pace                             with no coordinator
   ├ coordinated ── dispatch, journal, relay   for Dynamo's handoff
   ├ fleet ── forkserver                       starts and kills the workers
   │  control (a socket pair)
worker ── wire (TCP) ── worker                 sockets and timers come from io_loop
   ├ peers                                     its requests and its mail, with no coordinator
   ├ rendezvous, session, faults               the two sides of Dynamo's handoff: no socket
   └ passes, turns                             the schedulers on a clock: no socket
"""
