//! Values as bytes: sections 1.4, 2 and 7.1 of the protocol.
//!
//! The decoder trusts no length. It allocates only for bytes that arrived, or that the limits allow after
//! decompression, and each of its recursions goes one level deeper towards `Limits::depth`.

use rmp::Marker;
use rmp::encode::{self, ByteBuf};

use crate::array::{Array, DType, item_count};
use crate::error::{Error, Result};
use crate::value::Value;

const ARRAY: i8 = 1;
const FRAMED_ARRAY: i8 = 2;
const SCALAR: i8 = 3;
const TUPLE: i8 = 4;
const BIG_INT: i8 = 5;
const OBJECTS: i8 = 6;
const GRAPH: i8 = 7;
const SPACE: i8 = 8;
const GENERATOR: i8 = 9;

/// What one message may hold. While coding, what it may still hold.
#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: usize,
    pub frames: usize,
    pub depth: usize,
    pub values: usize,
}

impl Limits {
    /// The most that this client takes, whatever a worker offers.
    pub const MAX: Self = Self { bytes: 1 << 28, frames: 1024, depth: 64, values: 1 << 20 };

    pub fn spend_bytes(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(|| past("max_message_bytes"))?;
        Ok(())
    }

    fn enter(&mut self, items: usize, level: usize) -> Result<()> {
        if level > self.depth {
            return Err(past("max_depth"));
        }
        self.values = self.values.checked_sub(items).ok_or_else(|| past("max_values"))?;
        Ok(())
    }
}

fn past(limit: &str) -> Error {
    Error::protocol(format!("the message passes the limit {limit}"))
}

/// Decodes a header and the raw frames after it.
pub fn decode(header: &[u8], frames: Vec<Vec<u8>>, mut left: Limits) -> Result<Value> {
    if frames.len() > left.frames {
        return Err(past("max_frames"));
    }
    left.spend_bytes(header.len())?;
    Decoder { frames, left }.whole(header, 1)
}

struct Decoder {
    /// A frame is emptied when its array takes it.
    frames: Vec<Vec<u8>>,
    left: Limits,
}

fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8]> {
    input.split_off(..length).ok_or_else(|| Error::protocol("the message ends in the middle of a value"))
}

fn fixed<const N: usize>(input: &mut &[u8]) -> Result<[u8; N]> {
    let bytes = take(input, N)?;
    Ok(std::array::from_fn(|i| bytes[i]))
}

/// Reads the length that follows a marker, or that is part of it.
fn length(marker: Marker, input: &mut &[u8]) -> Result<usize> {
    use Marker::*;
    Ok(match marker {
        FixStr(n) | FixArray(n) | FixMap(n) => n.into(),
        FixExt1 => 1,
        FixExt2 => 2,
        FixExt4 => 4,
        FixExt8 => 8,
        FixExt16 => 16,
        Str8 | Bin8 | Ext8 => u8::from_be_bytes(fixed(input)?).into(),
        Str16 | Bin16 | Ext16 | Array16 | Map16 => u16::from_be_bytes(fixed(input)?).into(),
        Str32 | Bin32 | Ext32 | Array32 | Map32 => u32::from_be_bytes(fixed(input)?) as usize,
        _ => 0,
    })
}

fn array_head(input: &mut &[u8]) -> Result<(DType, Vec<usize>)> {
    let [kind, size, ndim] = fixed(input)?;
    let shape = (0..ndim).map(|_| Ok(u32::from_le_bytes(fixed(input)?) as usize)).collect::<Result<_>>()?;
    Ok((DType::from_head(kind, size)?, shape))
}

/// Drops the high bytes that only repeat the sign.
fn shortest(mut bytes: &[u8]) -> &[u8] {
    while let [.., 0..=0x7f, 0] | [.., 0x80..=0xff, 0xff] = bytes {
        bytes = &bytes[..bytes.len() - 1];
    }
    bytes
}

fn big_int(payload: &[u8]) -> Result<Value> {
    if !(1..=1024).contains(&payload.len()) {
        return Err(Error::protocol(format!("a big integer has 1 to 1024 bytes, got {}", payload.len())));
    }
    let bytes = shortest(payload);
    if bytes.len() > 16 {
        return Ok(Value::BigInt(bytes.to_vec()));
    }
    let mut wide = [if bytes[bytes.len() - 1] < 0x80 { 0 } else { 0xff }; 16];
    wide[..bytes.len()].copy_from_slice(bytes);
    Ok(Value::Int(i128::from_le_bytes(wide)))
}

fn objects([kind, shape, items]: [Value; 3]) -> Result<Value> {
    let strings = match kind.text()? {
        "O" => false,
        "U" => true,
        other => return Err(Error::protocol(format!("expected kind \"O\" or \"U\", got {other:?}"))),
    };
    let shape = shape.each(Value::integer)?;
    items.list_of(item_count(&shape)?)?;
    if strings {
        items.each(Value::text)?;
    }
    let Value::List(items) = items else { return Err(items.mismatch("a list")) };
    Ok(Value::Objects { strings, shape, items })
}

fn triple(items: Vec<Value>) -> Result<[Value; 3]> {
    let count = items.len();
    items.try_into().map_err(|_| Error::protocol(format!("expected 3 items, got {count}")))
}

impl Decoder {
    fn whole(&mut self, mut input: &[u8], level: usize) -> Result<Value> {
        let value = self.value(&mut input, level)?;
        if !input.is_empty() {
            return Err(Error::protocol(format!("{} bytes follow the value", input.len())));
        }
        Ok(value)
    }

    fn value(&mut self, input: &mut &[u8], level: usize) -> Result<Value> {
        use Marker::*;
        let marker = Marker::from_u8(take(input, 1)?[0]);
        let length = length(marker, input)?;
        Ok(match marker {
            FixArray(_) | Array16 | Array32 => {
                self.left.enter(length, level)?;
                Value::List((0..length).map(|_| self.value(input, level + 1)).collect::<Result<_>>()?)
            }
            FixMap(_) | Map16 | Map32 => {
                self.left.enter(length, level)?;
                let entry = |_| Ok((self.value(input, level + 1)?, self.value(input, level + 1)?));
                Value::Map((0..length).map(entry).collect::<Result<_>>()?)
            }
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => {
                let code = i8::from_be_bytes(fixed(input)?);
                self.extension(code, take(input, length)?, level)?
            }
            FixStr(_) | Str8 | Str16 | Str32 => {
                let text = std::str::from_utf8(take(input, length)?);
                text.map_err(|_| Error::protocol("a string is not UTF-8"))?.into()
            }
            Bin8 | Bin16 | Bin32 => Value::Bytes(take(input, length)?.to_vec()),
            _ => atom(marker, input)?,
        })
    }

    fn extension(&mut self, code: i8, mut payload: &[u8], level: usize) -> Result<Value> {
        use Marker::*;
        match code {
            ARRAY => {
                let (dtype, shape) = array_head(&mut payload)?;
                Array::checked(dtype, shape, payload.to_vec()).map(Value::Array)
            }
            FRAMED_ARRAY => self.framed_array(payload).map(Value::Array),
            SCALAR => {
                let [kind, size] = fixed(&mut payload)?;
                Array::checked(DType::from_head(kind, size)?, vec![], payload.to_vec()).map(Value::Scalar)
            }
            BIG_INT => big_int(payload),
            TUPLE | OBJECTS | GRAPH | SPACE | GENERATOR => {
                let wrong = || Error::protocol(format!("extension {code} has the wrong kind of payload"));
                // Look before descending: extensions directly inside one another would add no level.
                let marker = payload.first().map(|&byte| Marker::from_u8(byte));
                if !matches!(marker, Some(FixArray(_) | Array16 | Array32 | FixMap(_) | Map16 | Map32)) {
                    return Err(wrong());
                }
                match (code, self.whole(payload, level)?) {
                    (TUPLE, Value::List(items)) => Ok(Value::Tuple(items)),
                    (OBJECTS, Value::List(items)) => objects(triple(items)?),
                    (GRAPH, Value::List(items)) => Ok(Value::Graph(triple(items)?.into())),
                    (SPACE, map @ Value::Map(_)) => Ok(Value::Space(map.into())),
                    (GENERATOR, map @ Value::Map(_)) => Ok(Value::Generator(map.into())),
                    _ => Err(wrong()),
                }
            }
            _ => Err(Error::protocol(format!("unknown extension {code}"))),
        }
    }

    fn framed_array(&mut self, mut payload: &[u8]) -> Result<Array> {
        let (dtype, shape) = array_head(&mut payload)?;
        let index = u32::from_le_bytes(fixed(&mut payload)?) as usize;
        let frame = self.frames.get_mut(index).map(std::mem::take).unwrap_or_default();
        if frame.is_empty() {
            return Err(Error::protocol(format!("frame {index} is missing, empty or used twice")));
        }
        let size = dtype.bytes_for(&shape)?;
        self.left.spend_bytes(size)?;
        let data = match payload {
            [0] => frame,
            [1] => lz4_flex::block::decompress(&frame, size).map_err(|error| {
                Error::protocol(format!("frame {index} is not LZ4 of {size} bytes: {error}"))
            })?,
            _ => return Err(Error::protocol(format!("frame {index} has an unknown codec"))),
        };
        Array::checked(dtype, shape, data)
    }
}

fn atom(marker: Marker, input: &mut &[u8]) -> Result<Value> {
    use Marker::*;
    Ok(match marker {
        Null => Value::Nil,
        True => Value::Bool(true),
        False => Value::Bool(false),
        FixPos(n) => Value::Int(n.into()),
        FixNeg(n) => Value::Int(n.into()),
        U8 => Value::Int(u8::from_be_bytes(fixed(input)?).into()),
        U16 => Value::Int(u16::from_be_bytes(fixed(input)?).into()),
        U32 => Value::Int(u32::from_be_bytes(fixed(input)?).into()),
        U64 => Value::Int(u64::from_be_bytes(fixed(input)?).into()),
        I8 => Value::Int(i8::from_be_bytes(fixed(input)?).into()),
        I16 => Value::Int(i16::from_be_bytes(fixed(input)?).into()),
        I32 => Value::Int(i32::from_be_bytes(fixed(input)?).into()),
        I64 => Value::Int(i64::from_be_bytes(fixed(input)?).into()),
        F32 => Value::Float(f32::from_be_bytes(fixed(input)?).into()),
        F64 => Value::Float(f64::from_be_bytes(fixed(input)?)),
        _ => return Err(Error::protocol(format!("{:#04x} starts no msgpack value", marker.to_u8()))),
    })
}

/// Encodes a header, with every array inline.
pub fn encode(value: &Value, mut left: Limits) -> Result<Vec<u8>> {
    let mut out = ByteBuf::new();
    write(&mut out, value, &mut left, 1).map_err(Error::blame_caller)?;
    left.spend_bytes(out.as_slice().len()).map_err(Error::blame_caller)?;
    Ok(out.into_vec())
}

// Writing to a `ByteBuf` cannot fail, and a length cut to 32 bits is far past `max_message_bytes`.
fn write(out: &mut ByteBuf, value: &Value, left: &mut Limits, level: usize) -> Result<()> {
    let mut payload = ByteBuf::new();
    match value {
        Value::Nil => _ = encode::write_nil(out),
        Value::Bool(flag) => _ = encode::write_bool(out, *flag),
        Value::Int(n) => match (u64::try_from(*n), i64::try_from(*n)) {
            (Ok(n), _) => _ = encode::write_uint(out, n),
            (_, Ok(n)) => _ = encode::write_sint(out, n),
            _ => write_extension(out, BIG_INT, &[shortest(&n.to_le_bytes())]),
        },
        Value::BigInt(bytes) => {
            big_int(bytes)?;
            write_extension(out, BIG_INT, &[bytes]);
        }
        Value::Float(x) => _ = encode::write_f64(out, *x),
        Value::Str(text) => _ = encode::write_str(out, text),
        Value::Bytes(bytes) => _ = encode::write_bin(out, bytes),
        Value::List(items) => write_list(out, items, left, level)?,
        Value::Map(entries) => {
            left.enter(entries.len(), level)?;
            _ = encode::write_map_len(out, entries.len() as u32);
            for (key, value) in entries {
                write(out, key, left, level + 1)?;
                write(out, value, left, level + 1)?;
            }
        }
        Value::Scalar(array) => {
            let dtype = array.dtype();
            array.expect(dtype, &[])?;
            write_extension(out, SCALAR, &[&[dtype.kind(), dtype.size() as u8], array.as_bytes()]);
        }
        Value::Array(array) => {
            let mut head = vec![array.dtype().kind(), array.dtype().size() as u8, array.shape().len() as u8];
            head.extend(array.shape().iter().flat_map(|&size| (size as u32).to_le_bytes()));
            write_extension(out, ARRAY, &[&head, array.as_bytes()]);
        }
        Value::Tuple(items) => {
            write_list(&mut payload, items, left, level)?;
            write_extension(out, TUPLE, &[payload.as_slice()]);
        }
        Value::Objects { strings, shape, items } => {
            let shape = Value::List(shape.iter().map(|&size| size.into()).collect());
            let parts = [if *strings { "U" } else { "O" }.into(), shape, items.clone().into()];
            write_list(&mut payload, &parts, left, level)?;
            objects(parts)?;
            write_extension(out, OBJECTS, &[payload.as_slice()]);
        }
        Value::Graph(parts) => {
            write_list(&mut payload, parts.as_slice(), left, level)?;
            write_extension(out, GRAPH, &[payload.as_slice()]);
        }
        Value::Space(map) | Value::Generator(map) => {
            map.entries()?;
            write(&mut payload, map, left, level)?;
            let code = if matches!(value, Value::Space(_)) { SPACE } else { GENERATOR };
            write_extension(out, code, &[payload.as_slice()]);
        }
    }
    Ok(())
}

fn write_list(out: &mut ByteBuf, items: &[Value], left: &mut Limits, level: usize) -> Result<()> {
    left.enter(items.len(), level)?;
    _ = encode::write_array_len(out, items.len() as u32);
    items.iter().try_for_each(|item| write(out, item, left, level + 1))
}

fn write_extension(out: &mut ByteBuf, code: i8, parts: &[&[u8]]) {
    _ = encode::write_ext_meta(out, parts.iter().map(|part| part.len()).sum::<usize>() as u32, code);
    for part in parts {
        out.as_mut_vec().extend_from_slice(part);
    }
}
