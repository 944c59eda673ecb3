//! Everything that can travel in a message, and typed access to a peer's fields.

use crate::array::Array;
use crate::error::{Error, Result};

/// An observation, an action, an info or an option.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// Python's `None`.
    Nil,
    /// A boolean.
    Bool(bool),
    /// An integer.
    Int(i128),
    /// An integer too large for `Int`, in little-endian two's complement.
    BigInt(Vec<u8>),
    /// A float.
    Float(f64),
    /// A string.
    Str(String),
    /// Binary data.
    Bytes(Vec<u8>),
    /// A list.
    List(Vec<Value>),
    /// A Python tuple.
    Tuple(Vec<Value>),
    /// A map, in order.
    Map(Vec<(Value, Value)>),
    /// An array of numbers.
    Array(Array),
    /// A number that keeps its dtype: an array with no dimensions.
    Scalar(Array),
    /// A NumPy array of objects or strings.
    Objects {
        /// Whether it is an array of strings.
        strings: bool,
        /// The size of each dimension.
        shape: Vec<usize>,
        /// The items in row-major order.
        items: Vec<Value>,
    },
    /// A value of a `Graph` space: nodes, edges and edge links.
    Graph(Box<[Value; 3]>),
    /// The description of a space, which [`Space::from_value`](crate::Space::from_value) reads.
    Space(Box<Value>),
    /// The state of a NumPy random generator.
    Generator(Box<Value>),
}

impl Value {
    /// A map with string keys.
    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Value)>) -> Self {
        Self::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// The value of a string key, if this is a map that has it.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let Self::Map(entries) = self else { return None };
        entries.iter().rfind(|entry| entry.0.as_str() == Some(key)).map(|entry| &entry.1)
    }

    /// The text of a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) => Some(text),
            _ => None,
        }
    }

    /// The array of an array or a scalar.
    pub fn as_array(&self) -> Option<&Array> {
        match self {
            Self::Array(array) | Self::Scalar(array) => Some(array),
            _ => None,
        }
    }

    /// The items of a list or a tuple.
    pub fn as_list(&self) -> Option<&[Value]> {
        match self {
            Self::List(items) | Self::Tuple(items) => Some(items),
            _ => None,
        }
    }

    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        if let Self::Map(entries) = self {
            entries.retain(|entry| entry.0.as_str() != Some(key));
            entries.push((key.into(), value.into()));
        }
    }

    /// Moves a field out of a map. A missing one is nil.
    pub(crate) fn take(&mut self, key: &str) -> Value {
        let Self::Map(entries) = self else { return Self::Nil };
        let entry = entries.iter_mut().rfind(|entry| entry.0.as_str() == Some(key));
        entry.map_or(Self::Nil, |entry| std::mem::replace(&mut entry.1, Self::Nil))
    }

    /// Reads an optional field of a map with `read`. Nil counts as absent.
    pub(crate) fn optional<'a, T>(
        &'a self,
        key: &str,
        read: impl FnOnce(&'a Value) -> Result<T>,
    ) -> Result<Option<T>> {
        self.entries()?;
        let value = self.get(key).filter(|value| !matches!(value, Self::Nil));
        value.map(read).transpose().map_err(|error| error.within(key))
    }

    pub(crate) fn field<'a, T>(&'a self, key: &str, read: impl FnOnce(&'a Value) -> Result<T>) -> Result<T> {
        self.optional(key, read)?.ok_or_else(|| Error::protocol(format!("{key} is missing")))
    }

    pub(crate) fn entries(&self) -> Result<&[(Value, Value)]> {
        match self {
            Self::Map(entries) => Ok(entries),
            _ => Err(self.mismatch("a map")),
        }
    }

    pub(crate) fn list(&self) -> Result<&[Value]> {
        self.as_list().ok_or_else(|| self.mismatch("a list"))
    }

    pub(crate) fn list_of(&self, length: usize) -> Result<&[Value]> {
        match self.list()? {
            items if items.len() == length => Ok(items),
            items => Err(Error::protocol(format!("expected {length} items, got {}", items.len()))),
        }
    }

    pub(crate) fn each<'a, T>(&'a self, read: impl FnMut(&'a Value) -> Result<T>) -> Result<Vec<T>> {
        self.list()?.iter().map(read).collect()
    }

    pub(crate) fn text(&self) -> Result<&str> {
        self.as_str().ok_or_else(|| self.mismatch("a string"))
    }

    pub(crate) fn array(&self) -> Result<&Array> {
        self.as_array().ok_or_else(|| self.mismatch("an array"))
    }

    pub(crate) fn flag(&self) -> Result<bool> {
        match self {
            Self::Bool(flag) => Ok(*flag),
            _ => Err(self.mismatch("a boolean")),
        }
    }

    pub(crate) fn integer<T: TryFrom<i128>>(&self) -> Result<T> {
        match self {
            Self::Int(n) => T::try_from(*n).map_err(|_| Error::protocol(format!("{n} is out of range"))),
            _ => Err(self.mismatch("an integer")),
        }
    }

    pub(crate) fn positive(&self) -> Result<usize> {
        match self.integer()? {
            0 => Err(Error::protocol("expected at least 1, got 0")),
            n => Ok(n),
        }
    }

    pub(crate) fn float(&self) -> Result<f64> {
        match self {
            Self::Float(x) => Ok(*x),
            Self::Int(n) => Ok(*n as f64),
            _ => Err(self.mismatch("a float")),
        }
    }

    pub(crate) fn mismatch(&self, expected: &str) -> Error {
        let got = match self {
            Self::Nil => "nil",
            Self::Bool(_) => "a boolean",
            Self::Int(_) => "an integer",
            Self::BigInt(_) => "a big integer",
            Self::Float(_) => "a float",
            Self::Str(_) => "a string",
            Self::Bytes(_) => "binary",
            Self::List(_) => "a list",
            Self::Tuple(_) => "a tuple",
            Self::Map(_) => "a map",
            Self::Array(_) => "an array",
            Self::Scalar(_) => "a scalar",
            Self::Objects { .. } => "an array of objects",
            Self::Graph(_) => "a graph",
            Self::Space(_) => "a space",
            Self::Generator(_) => "a random generator",
        };
        Error::protocol(format!("expected {expected}, got {got}"))
    }
}

macro_rules! conversions {
    ($($rust:ty => $variant:ident),*) => {$(
        impl From<$rust> for Value {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
conversions!(bool => Bool, i32 => Int, i64 => Int, u64 => Int, f64 => Float, &str => Str, String => Str,
    Array => Array, Vec<Value> => List);

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        Self::Int(value as i128)
    }
}
