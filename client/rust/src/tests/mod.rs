mod client;
mod fake;
mod rollouts;
mod vectors;
