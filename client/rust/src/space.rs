//! Spaces, and the columns that hold their values: sections 3.1 and 3.2 of the protocol.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::array::{Array, DType, item_count};
use crate::error::{Error, Result};
use crate::value::Value;
use crate::wire::Limits;

/// One of Gymnasium's spaces, as data. The fields mean what they do there.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Space {
    /// `low` and `high` have the box's dtype and shape. The bool arrays say where an integer box is
    /// bounded, and `None` means everywhere. A float box is bounded where its bounds are finite.
    Box {
        low: Array,
        high: Array,
        bounded_below: Option<Array>,
        bounded_above: Option<Array>,
    },
    Discrete {
        n: u64,
        start: i128,
        dtype: DType,
    },
    /// Both arrays have the space's dtype and shape.
    MultiDiscrete {
        nvec: Array,
        start: Array,
    },
    MultiBinary {
        shape: Vec<usize>,
    },
    Text {
        min_length: usize,
        max_length: usize,
        charset: String,
    },
    Tuple(Vec<Space>),
    OneOf(Vec<Space>),
    Dict(Vec<(Value, Space)>),
    Sequence {
        space: Box<Space>,
        stack: bool,
    },
    Graph {
        node_space: Box<Space>,
        edge_space: Option<Box<Space>>,
    },
    /// A space of some other class.
    Opaque {
        name: String,
    },
}

impl Space {
    /// Reads the description of a space, such as a [`Value::Space`] in an info.
    pub fn from_value(value: &Value) -> Result<Self> {
        // Bounds are expanded to their shape, so a short description could ask for any amount of memory.
        let mut left = Limits { bytes: 4 * Limits::MAX.bytes, ..Limits::MAX };
        parse(value, &mut left)
    }

    /// The dtype and shape of one value, if values are arrays.
    pub fn layout(&self) -> Option<(DType, &[usize])> {
        match self {
            Self::Box { low: array, .. } | Self::MultiDiscrete { nvec: array, .. } => {
                Some((array.dtype(), array.shape()))
            }
            Self::Discrete { dtype, .. } => Some((*dtype, &[])),
            Self::MultiBinary { shape } => Some((DType::Int8, shape)),
            _ => None,
        }
    }

    /// Equality as in Gymnasium, where a charset is a set: Python orders it anew in each process.
    pub(crate) fn agrees(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Text { min_length, max_length, charset },
                Self::Text { min_length: min, max_length: max, charset: chars },
            ) => {
                (min_length, max_length) == (min, max)
                    && BTreeSet::from_iter(charset.chars()) == BTreeSet::from_iter(chars.chars())
            }
            (Self::Tuple(a), Self::Tuple(b)) | (Self::OneOf(a), Self::OneOf(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.agrees(b))
            }
            (Self::Dict(a), Self::Dict(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.0 == b.0 && a.1.agrees(&b.1))
            }
            (Self::Sequence { space: a, stack }, Self::Sequence { space: b, stack: other }) => {
                stack == other && a.agrees(b)
            }
            _ => self == other,
        }
    }

    /// Checks that `columns` holds `n` values, and gives it one form: maps in the space's order, and lists.
    pub(crate) fn columns(&self, columns: Value, n: usize) -> Result<Value> {
        if let Some((dtype, shape)) = self.layout() {
            columns.array()?.expect(dtype, &[&[n], shape].concat())?;
            return Ok(columns);
        }
        match (self, columns) {
            (Self::Dict(spaces), Value::Map(mut entries)) => {
                let column = |(key, space): &(Value, Space)| {
                    let name = || key.as_str().map_or_else(|| format!("{key:?}"), str::to_owned);
                    let index = entries.iter().position(|entry| entry.0 == *key);
                    let index = index.ok_or_else(|| Error::protocol(format!("{} is missing", name())))?;
                    let (key, column) = entries.swap_remove(index);
                    Ok((key, space.columns(column, n).map_err(|error| error.within(&name()))?))
                };
                spaces.iter().map(column).collect::<Result<_>>().map(Value::Map)
            }
            (Self::Dict(_), other) => Err(other.mismatch("a map")),
            (_, Value::List(items) | Value::Tuple(items)) => {
                let expected = if let Self::Tuple(spaces) = self { spaces.len() } else { n };
                if items.len() != expected {
                    return Err(Error::protocol(format!("expected {expected} items, got {}", items.len())));
                }
                let Self::Tuple(spaces) = self else { return Ok(Value::List(items)) };
                let columns = spaces.iter().zip(items).map(|(space, column)| space.columns(column, n));
                columns.collect::<Result<_>>().map(Value::List)
            }
            (_, other) => Err(other.mismatch("a list")),
        }
    }

    /// Some rows of what [`Self::columns`] returned.
    pub(crate) fn rows(&self, columns: &Value, rows: &Range<usize>) -> Value {
        match (self, columns) {
            (Self::Dict(spaces), Value::Map(entries)) => {
                let pairs = spaces.iter().zip(entries);
                Value::Map(
                    pairs.map(|((key, space), entry)| (key.clone(), space.rows(&entry.1, rows))).collect(),
                )
            }
            (Self::Tuple(spaces), Value::List(items)) => {
                Value::List(spaces.iter().zip(items).map(|(space, item)| space.rows(item, rows)).collect())
            }
            (_, Value::Array(array)) => array.rows(rows.clone()).into(),
            (_, Value::List(items)) => items[rows.clone()].to_vec().into(),
            _ => unreachable!("the columns were checked"),
        }
    }

    /// Joins two results of [`Self::columns`]. `columns` may also be nil, for no rows yet.
    pub(crate) fn append(&self, columns: &mut Value, more: Value) {
        match (self, columns, more) {
            (_, empty @ Value::Nil, more) => *empty = more,
            (Self::Dict(spaces), Value::Map(entries), Value::Map(more)) => {
                for (((_, space), entry), more) in spaces.iter().zip(entries).zip(more) {
                    space.append(&mut entry.1, more.1);
                }
            }
            (Self::Tuple(spaces), Value::List(items), Value::List(more)) => {
                for ((space, item), more) in spaces.iter().zip(items).zip(more) {
                    space.append(item, more);
                }
            }
            (_, Value::Array(array), Value::Array(more)) => array.append(&more),
            (_, Value::List(items), Value::List(more)) => items.extend(more),
            _ => unreachable!("the columns were checked"),
        }
    }
}

fn parse(map: &Value, left: &mut Limits) -> Result<Space> {
    let map = if let Value::Space(inner) = map { inner } else { map };
    let dtype = |name: &Value| DType::from_name(name.text()?);
    Ok(match map.field("type", Value::text)? {
        "Box" => {
            let (dtype, shape) = (map.field("dtype", dtype)?, map.field("shape", shape)?);
            let low = map.field("low", |bound| expand(bound.array()?, dtype, &shape, left))?;
            let high = map.field("high", |bound| expand(bound.array()?, dtype, &shape, left))?;
            let mut bounded = |key| -> Result<_> {
                let flags = map.optional(key, |flags| expand(flags.array()?, DType::Bool, &shape, left))?;
                Ok(flags.filter(|flags| dtype.is_integer() && flags.as_bytes().contains(&0)))
            };
            let (bounded_below, bounded_above) = (bounded("bounded_below")?, bounded("bounded_above")?);
            Space::Box { low, high, bounded_below, bounded_above }
        }
        "Discrete" => Space::Discrete {
            n: map.field("n", Value::positive)? as u64,
            start: map.optional("start", Value::integer)?.unwrap_or(0),
            dtype: integer(map.optional("dtype", dtype)?.unwrap_or(DType::Int64))?,
        },
        "MultiDiscrete" => {
            let nvec = map.field("nvec", Value::array)?.clone();
            let dtype = integer(nvec.dtype())?;
            let zero = Array::checked(dtype, vec![], vec![0; dtype.size()])?;
            let start = map.optional("start", Value::array)?.unwrap_or(&zero);
            Space::MultiDiscrete { start: expand(start, dtype, nvec.shape(), left)?, nvec }
        }
        "MultiBinary" => Space::MultiBinary {
            shape: map
                .field("n", |n| if let Value::Int(_) = n { Ok(vec![n.integer()?]) } else { shape(n) })?,
        },
        "Text" => Space::Text {
            min_length: map.field("min_length", Value::integer)?,
            max_length: map.field("max_length", Value::integer)?,
            charset: map.field("charset", Value::text)?.into(),
        },
        "Tuple" => Space::Tuple(map.field("spaces", |spaces| spaces.each(|space| parse(space, left)))?),
        "OneOf" => Space::OneOf(map.field("spaces", |spaces| spaces.each(|space| parse(space, left)))?),
        "Dict" => Space::Dict(map.field("spaces", |pairs| {
            pairs.each(|pair| {
                let pair = pair.list_of(2)?;
                Ok((pair[0].clone(), parse(&pair[1], left)?))
            })
        })?),
        "Sequence" => Space::Sequence {
            space: map.field("space", |space| parse(space, left))?.into(),
            stack: map.optional("stack", Value::flag)?.unwrap_or(false),
        },
        "Graph" => Space::Graph {
            node_space: map.field("node_space", |space| parse(space, left))?.into(),
            edge_space: map.optional("edge_space", |space| parse(space, left))?.map(Box::new),
        },
        "Opaque" => Space::Opaque { name: map.field("name", Value::text)?.into() },
        other => return Err(Error::protocol(format!("unknown type of space {other:?}"))),
    })
}

fn shape(sizes: &Value) -> Result<Vec<usize>> {
    let shape = sizes.each(Value::integer)?;
    item_count(&shape)?;
    Ok(shape)
}

fn integer(dtype: DType) -> Result<DType> {
    if dtype.is_integer() {
        return Ok(dtype);
    }
    Err(Error::protocol(format!("expected an integer dtype, got {dtype}")))
}

/// An array of `shape`, from one of that shape or one item that holds everywhere.
fn expand(array: &Array, dtype: DType, shape: &[usize], left: &mut Limits) -> Result<Array> {
    if !array.shape().is_empty() {
        array.expect(dtype, shape)?;
        return Ok(array.clone());
    }
    array.expect(dtype, &[])?;
    left.spend_bytes(dtype.bytes_for(shape)?)?;
    Array::checked(dtype, shape.to_vec(), array.as_bytes().repeat(item_count(shape)?))
}
