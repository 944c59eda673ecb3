mod client;
mod fake;
mod vectors;
