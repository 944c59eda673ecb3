//! Both forms of `infos` as one map per env: section 3.3 of the protocol.

use crate::error::{Error, Result};
use crate::value::Value;

pub fn per_row(infos: Value, n: usize) -> Result<Vec<Value>> {
    match infos {
        Value::Nil => Ok(vec![Value::Map(Vec::new()); n]),
        Value::Map(_) => from_columns(&infos, n),
        Value::List(rows) if rows.len() == n => {
            rows.iter().try_for_each(|row| row.entries().map(drop))?;
            Ok(rows)
        }
        _ => Err(infos.mismatch(&format!("a list of {n} maps or a map of columns"))),
    }
}

fn from_columns(columns: &Value, n: usize) -> Result<Vec<Value>> {
    let mut maps = vec![Vec::new(); n];
    for (key, column) in columns.entries()? {
        let (rows, values) = read_column(column, n).map_err(|e| e.within(key.as_str().unwrap_or("a key")))?;
        for (row, value) in rows.into_iter().zip(values) {
            maps[row].push((key.clone(), value));
        }
    }
    Ok(maps.into_iter().map(Value::Map).collect())
}

/// The rows that have a key, and their values.
fn read_column(column: &Value, n: usize) -> Result<(Vec<usize>, Vec<Value>)> {
    if let Value::Array(_) = column {
        return Ok(((0..n).collect(), split(column, n)?));
    }
    let rows = column.optional("rows", |rows| rows.each(Value::integer))?.unwrap_or_else(|| (0..n).collect());
    if !rows.is_sorted_by(|a, b| a < b) || rows.last().is_some_and(|&row| row >= n) {
        return Err(Error::protocol(format!("rows must ascend and be below {n}")));
    }
    let forms = [
        column.optional("array", |array| split(array, rows.len()))?,
        column.optional("values", |values| values.list_of(rows.len()).map(<[Value]>::to_vec))?,
        column.optional("columns", |columns| from_columns(columns, rows.len()))?,
    ];
    match forms {
        [Some(values), None, None] | [None, Some(values), None] | [None, None, Some(values)] => {
            Ok((rows, values))
        }
        _ => Err(Error::protocol("expected exactly one of array, values and columns")),
    }
}

fn split(column: &Value, n: usize) -> Result<Vec<Value>> {
    let array = column.array()?;
    if array.shape().first() != Some(&n) {
        return Err(Error::protocol(format!("expected {n} rows, got shape {:?}", array.shape())));
    }
    let wrap = if array.shape().len() == 1 { Value::Scalar } else { Value::Array };
    Ok((0..n).map(|row| wrap(array.row(row))).collect())
}
