//! One job, from its submit to its end.

mod advice;
mod bad_input;
mod bookings;
mod choosing;
mod conda;
mod environment;
mod launching;
mod mistakes;
mod processes;
mod sharing;
mod venv;
