"""Self-Forcing, CausVid, LongLive, Krea Realtime and Causal Forcing: endless video that text steers."""
