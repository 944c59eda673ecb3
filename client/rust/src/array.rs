//! N-dimensional arrays, kept as the little-endian bytes that travel.

use std::fmt;
use std::ops::Range;

use crate::error::{Error, Result};

pub(crate) const MAX_NDIM: usize = 32;

/// The type of an array's items, named as in NumPy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum DType {
    Bool,
    Int8,
    Int16,
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Float16,
    Float32,
    Float64,
    Complex64,
    Complex128,
}

/// Each dtype's name, kind and item size, in the enum's order.
const DTYPES: [(DType, &str, u8, u8); 14] = [
    (DType::Bool, "bool", b'b', 1),
    (DType::Int8, "int8", b'i', 1),
    (DType::Int16, "int16", b'i', 2),
    (DType::Int32, "int32", b'i', 4),
    (DType::Int64, "int64", b'i', 8),
    (DType::Uint8, "uint8", b'u', 1),
    (DType::Uint16, "uint16", b'u', 2),
    (DType::Uint32, "uint32", b'u', 4),
    (DType::Uint64, "uint64", b'u', 8),
    (DType::Float16, "float16", b'f', 2),
    (DType::Float32, "float32", b'f', 4),
    (DType::Float64, "float64", b'f', 8),
    (DType::Complex64, "complex64", b'c', 8),
    (DType::Complex128, "complex128", b'c', 16),
];

impl DType {
    /// The size of one item in bytes.
    pub fn size(self) -> usize {
        DTYPES[self as usize].3.into()
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        matches!(self.kind(), b'i' | b'u')
    }

    pub(crate) fn kind(self) -> u8 {
        DTYPES[self as usize].2
    }

    pub(crate) fn from_name(name: &str) -> Result<Self> {
        let found = DTYPES.iter().find(|entry| entry.1 == name);
        found.map(|entry| entry.0).ok_or_else(|| Error::protocol(format!("unknown dtype {name:?}")))
    }

    pub(crate) fn from_head(kind: u8, size: u8) -> Result<Self> {
        let found = DTYPES.iter().find(|entry| (entry.2, entry.3) == (kind, size));
        found
            .map(|entry| entry.0)
            .ok_or_else(|| Error::protocol(format!("no dtype has kind {kind:#04x} and item size {size}")))
    }

    /// The length of the data of an array of this dtype and `shape`.
    pub(crate) fn bytes_for(self, shape: &[usize]) -> Result<usize> {
        item_count(shape)?
            .checked_mul(self.size())
            .ok_or_else(|| Error::protocol(format!("shape {shape:?} is too large")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(DTYPES[*self as usize].1)
    }
}

pub(crate) fn item_count(shape: &[usize]) -> Result<usize> {
    let fits = shape.len() <= MAX_NDIM && shape.iter().all(|&size| u32::try_from(size).is_ok());
    // As in NumPy, the other sizes must not overflow even if one is 0.
    let product = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
    match product {
        Some(product) if fits => Ok(if shape.contains(&0) { 0 } else { product }),
        _ => Err(Error::protocol(format!("a shape of {} sizes is too large", shape.len()))),
    }
}

/// A Rust type that an [`Array`] can hold: `bool`, the integers up to 64 bits, `f32` and `f64`.
pub trait Element: Copy + sealed::Bytes {
    /// The matching dtype.
    const DTYPE: DType;
}

mod sealed {
    pub trait Bytes {
        fn read(item: &[u8]) -> Self;
        fn write(self, out: &mut Vec<u8>);
    }
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
        impl sealed::Bytes for $rust {
            fn read(item: &[u8]) -> Self {
                Self::from_le_bytes(std::array::from_fn(|i| item[i]))
            }
            fn write(self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
elements!(i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64, u8 => Uint8, u16 => Uint16, u32 => Uint32,
    u64 => Uint64, f32 => Float32, f64 => Float64);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Bytes for bool {
    fn read(item: &[u8]) -> Self {
        item[0] != 0
    }
    fn write(self, out: &mut Vec<u8>) {
        out.push(self.into());
    }
}

/// An n-dimensional array in row-major order. Two arrays are equal if their bits are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    data: Vec<u8>,
}

impl Array {
    /// An array of `items`, which must fill `shape` exactly.
    pub fn new<T: Element>(shape: &[usize], items: &[T]) -> Result<Self> {
        let mut data = Vec::with_capacity(size_of_val(items));
        for item in items {
            item.write(&mut data);
        }
        Self::from_bytes(T::DTYPE, shape, data)
    }

    /// An array of any dtype from its little-endian bytes, which must fill `shape` exactly.
    pub fn from_bytes(dtype: DType, shape: &[usize], data: Vec<u8>) -> Result<Self> {
        Self::checked(dtype, shape.to_vec(), data).map_err(Error::blame_caller)
    }

    pub(crate) fn checked(dtype: DType, shape: Vec<usize>, data: Vec<u8>) -> Result<Self> {
        let (needed, got) = (dtype.bytes_for(&shape)?, data.len());
        if got != needed {
            return Err(Error::protocol(format!("{dtype}{shape:?} needs {needed} bytes, got {got}")));
        }
        if dtype == DType::Bool && data.iter().any(|&byte| byte > 1) {
            return Err(Error::protocol("a bool must be 0 or 1"));
        }
        Ok(Self { dtype, shape, data })
    }

    /// The type of the items.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The items as little-endian bytes, without a copy.
    pub fn as_bytes(&self) -> &[u8] {
        &self.data
    }

    /// The items, flat. Nothing is cast: `T` must match the dtype.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype {
            return Err(Error::invalid(format!("the array holds {}, not {}", self.dtype, T::DTYPE)));
        }
        Ok(self.data.chunks_exact(size_of::<T>()).map(T::read).collect())
    }

    pub(crate) fn expect(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        if self.dtype == dtype && self.shape == shape {
            return Ok(());
        }
        Err(Error::protocol(format!("expected {dtype}{shape:?}, got {}{:?}", self.dtype, self.shape)))
    }

    /// Some rows of an array that has them.
    pub(crate) fn rows(&self, rows: Range<usize>) -> Self {
        let stride = self.data.len() / self.shape[0];
        let shape = [&[rows.len()], &self.shape[1..]].concat();
        Self { dtype: self.dtype, shape, data: self.data[rows.start * stride..rows.end * stride].to_vec() }
    }

    pub(crate) fn row(&self, row: usize) -> Self {
        let mut array = self.rows(row..row + 1);
        array.shape.remove(0);
        array
    }

    pub(crate) fn zeros(dtype: DType, shape: Vec<usize>) -> Result<Self> {
        Ok(Self { dtype, data: vec![0; dtype.bytes_for(&shape)?], shape })
    }

    /// Copies in `part` from index `start` of `axis` on. Its dtype and its other axes must be the same.
    pub(crate) fn fill(&mut self, axis: usize, start: usize, part: &Self) {
        let item = self.shape[axis + 1..].iter().product::<usize>() * self.dtype.size();
        if !part.data.is_empty() {
            let blocks = self.data.chunks_mut(self.shape[axis] * item);
            for (all, own) in blocks.zip(part.data.chunks(part.shape[axis] * item)) {
                all[start * item..][..own.len()].copy_from_slice(own);
            }
        }
    }

    /// Adds the rows of an array of the same dtype and row shape.
    pub(crate) fn append(&mut self, other: &Self) {
        self.shape[0] += other.shape[0];
        self.data.extend_from_slice(&other.data);
    }
}
