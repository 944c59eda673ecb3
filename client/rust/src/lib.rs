#![doc = include_str!("../README.md")]

mod array;
mod builder;
mod env;
mod error;
mod infos;
mod keys;
mod lease;
mod link;
mod rollout;
mod space;
#[cfg(test)]
mod tests;
mod value;
mod wire;
mod worker;

pub use array::{Array, DType, Element};
pub use builder::{Builder, Remote};
pub use env::{Reset, Step, VectorEnv};
pub use error::{Error, ErrorKind, Result};
pub use rollout::Rollout;
pub use space::Space;
pub use value::Value;
