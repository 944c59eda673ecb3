//! The codec against the repository's byte vectors.

use serde_json::{Value as Json, json};

use crate::wire::{Limits, decode, encode};
use crate::{Array, DType, ErrorKind, Result, Space, Value, infos};

/// One list of vectors, without those in msgpack-numpy's encoding, which this client never asks for.
fn vectors(list: &str) -> Vec<Json> {
    let mut parser =
        serde_json::Deserializer::from_str(include_str!("../../../../tests/vectors/vectors.json"));
    parser.disable_recursion_limit();
    let all: Json = parser.into_iter().next().unwrap().unwrap();
    let applies = |vector: &&Json| !items(&vector["needs"]).any(|need| need == "msgpack_numpy");
    let vectors: Vec<_> = items(&all[list]).filter(applies).cloned().collect();
    assert!(vectors.len() > 10, "{list}");
    vectors
}

fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().unwrap().iter()
}

fn text(json: &Json) -> &str {
    json.as_str().unwrap()
}

fn bytes(hex: &Json) -> Vec<u8> {
    let hex = text(hex);
    (0..hex.len()).step_by(2).map(|i| u8::from_str_radix(&hex[i..i + 2], 16).unwrap()).collect()
}

fn number<T: std::str::FromStr<Err: std::fmt::Debug>>(json: &Json) -> T {
    json.to_string().trim_matches('"').parse().unwrap()
}

fn decode_hex(vector: &Json) -> Result<Value> {
    decode(&bytes(&vector["hex"]), vec![], Limits::MAX)
}

fn decode_frames(vector: &Json) -> Result<Value> {
    let mut frames = items(&vector["frames"]).map(bytes);
    decode(&frames.next().unwrap(), frames.collect(), Limits::MAX)
}

fn item(dtype: DType, json: &Json) -> Vec<u8> {
    match dtype {
        DType::Bool => vec![json.as_bool().unwrap().into()],
        DType::Float16 => {
            let x: f64 = number(json);
            let magnitude = |bits: u16| match (i32::from(bits >> 10), f64::from(bits & 0x3ff)) {
                (0, fraction) => fraction * 2f64.powi(-24),
                (31, _) => f64::INFINITY,
                (exponent, fraction) => (1024.0 + fraction) * 2f64.powi(exponent - 25),
            };
            let bits = (0..=0x7c00).find(|&bits| magnitude(bits) == x.abs()).unwrap();
            (bits | u16::from(x.is_sign_negative()) << 15).to_le_bytes().into()
        }
        DType::Float32 => number::<f32>(json).to_le_bytes().into(),
        DType::Float64 => number::<f64>(json).to_le_bytes().into(),
        DType::Complex64 => items(json).flat_map(|part| item(DType::Float32, part)).collect(),
        DType::Complex128 => items(json).flat_map(|part| item(DType::Float64, part)).collect(),
        _ => number::<i128>(json).to_le_bytes()[..dtype.size()].into(),
    }
}

fn dtype(json: &Json) -> DType {
    DType::from_name(text(&json["dtype"])).unwrap()
}

fn array(dtype: DType, shape: &Json, data: &Json) -> Array {
    let shape: Vec<usize> = items(shape).map(number).collect();
    Array::from_bytes(dtype, &shape, items(data).flat_map(|json| item(dtype, json)).collect()).unwrap()
}

fn integer(decimal: &str) -> Value {
    decimal.parse().map(Value::Int).unwrap_or_else(|_| {
        let mut bytes = vec![0u8];
        for digit in decimal.chars() {
            let mut carry = digit.to_digit(10).expect("a positive number");
            for byte in &mut bytes {
                carry += u32::from(*byte) * 10;
                (*byte, carry) = (carry as u8, carry >> 8);
            }
            if carry > 0 || bytes[bytes.len() - 1] >= 0x80 {
                bytes.push(carry as u8);
            }
        }
        Value::BigInt(bytes)
    })
}

fn value(json: &Json) -> Value {
    let values = || items(&json["items"]).map(value).collect();
    match text(&json["type"]) {
        "nil" => Value::Nil,
        "bool" => Value::Bool(number(&json["value"])),
        "int" => integer(&number::<String>(&json["value"])),
        "float" => Value::Float(number(&json["value"])),
        "str" => text(&json["value"]).into(),
        "bin" => Value::Bytes(bytes(&json["hex"])),
        "list" => Value::List(values()),
        "tuple" => Value::Tuple(values()),
        "map" => Value::Map(items(&json["entries"]).map(|pair| (value(&pair[0]), value(&pair[1]))).collect()),
        "array" => array(dtype(json), &json["shape"], &json["data"]).into(),
        "scalar" => Value::Scalar(array(dtype(json), &json!([]), &json!([json["value"]]))),
        "objects" => Value::Objects {
            strings: json["kind"] == "U",
            shape: items(&json["shape"]).map(number).collect(),
            items: values(),
        },
        "graph" => Value::Graph(["nodes", "edges", "edge_links"].map(|part| value(&json[part])).into()),
        other => panic!("unknown type of value {other}"),
    }
}

fn space(json: &Json) -> Space {
    let field = |key: &str| array(dtype(json), &json["shape"], &json[key]);
    let flags = |key: &str| {
        let flags = json.get(key).filter(|flags| items(flags).any(|flag| flag == false));
        flags.map(|flags| array(DType::Bool, &json["shape"], flags))
    };
    match text(&json["type"]) {
        "Box" => Space::Box {
            low: field("low"),
            high: field("high"),
            bounded_below: flags("bounded_below"),
            bounded_above: flags("bounded_above"),
        },
        "Discrete" => {
            Space::Discrete { n: number(&json["n"]), start: number(&json["start"]), dtype: dtype(json) }
        }
        "MultiDiscrete" => Space::MultiDiscrete { nvec: field("nvec"), start: field("start") },
        "MultiBinary" if json["n"].is_array() => {
            Space::MultiBinary { shape: items(&json["n"]).map(number).collect() }
        }
        "MultiBinary" => Space::MultiBinary { shape: vec![number(&json["n"])] },
        "Text" => Space::Text {
            min_length: number(&json["min_length"]),
            max_length: number(&json["max_length"]),
            charset: text(&json["charset"]).into(),
        },
        "Tuple" => Space::Tuple(items(&json["spaces"]).map(space).collect()),
        "OneOf" => Space::OneOf(items(&json["spaces"]).map(space).collect()),
        "Dict" => {
            Space::Dict(items(&json["spaces"]).map(|pair| (text(&pair[0]).into(), space(&pair[1]))).collect())
        }
        "Sequence" => Space::Sequence { space: space(&json["space"]).into(), stack: number(&json["stack"]) },
        "Graph" => Space::Graph {
            node_space: space(&json["node_space"]).into(),
            edge_space: json["edge_space"].is_object().then(|| space(&json["edge_space"]).into()),
        },
        "Opaque" => Space::Opaque { name: text(&json["name"]).into() },
        other => panic!("unknown type of space {other}"),
    }
}

#[test]
fn values_decode_and_encode() {
    for vector in vectors("values") {
        let (name, expected) = (&vector["name"], value(&vector["value"]));
        assert_eq!(decode_hex(&vector).unwrap(), expected, "{name}");
        if vector["shortest"] == true {
            assert_eq!(encode(&expected, Limits::MAX).unwrap(), bytes(&vector["hex"]), "{name}");
        }
    }
}

#[test]
fn invalid_values_are_refused() {
    // A generator's state is only passed on, never used, so its class does not matter here.
    for vector in vectors("invalid_values").iter().filter(|vector| vector["name"] != "generator_unknown") {
        assert_eq!(decode_hex(vector).map_err(|e| e.kind), Err(ErrorKind::Protocol), "{}", vector["name"]);
    }
}

#[test]
fn spaces_are_read() {
    for vector in vectors("spaces") {
        let read = Space::from_value(&decode_hex(&vector).unwrap()).unwrap();
        assert_eq!(read, space(&vector["space"]), "{}", vector["name"]);
    }
}

#[test]
fn invalid_spaces_are_refused() {
    for vector in vectors("invalid_spaces") {
        let read = Space::from_value(&decode_hex(&vector).unwrap());
        assert_eq!(read.map_err(|e| e.kind), Err(ErrorKind::Protocol), "{}", vector["name"]);
    }
}

#[test]
fn messages_decode() {
    for vector in vectors("messages") {
        assert_eq!(decode_frames(&vector).unwrap(), value(&vector["header"]), "{}", vector["name"]);
    }
}

#[test]
fn messages_with_bad_frames_or_depth_are_refused() {
    // The other invalid messages are about the fields of a request, which only a worker reads.
    let ours = |vector: &Json| {
        items(&vector["needs"]).any(|need| need == "frames") || vector["name"] == "65_levels_deep"
    };
    let vectors: Vec<_> = vectors("invalid_messages").into_iter().filter(ours).collect();
    assert!(vectors.len() > 5);
    for vector in vectors {
        assert_eq!(
            decode_frames(&vector).map_err(|e| e.kind),
            Err(ErrorKind::Protocol),
            "{}",
            vector["name"]
        );
    }
}

#[test]
fn endless_nesting_is_refused_without_overflowing_the_stack() {
    let lists = vec![0x91; 100_000];
    let tuples_in_tuples = (0..100_000u32).rev().flat_map(|left| {
        let [a, b, c, d] = (left * 6).to_be_bytes();
        [0xc9, a, b, c, d, 4]
    });
    for header in [lists, tuples_in_tuples.collect()] {
        assert_eq!(decode(&header, vec![], Limits::MAX).unwrap_err().kind, ErrorKind::Protocol);
    }
}

#[test]
fn no_damage_to_a_vector_makes_a_reader_panic() {
    let values = ["values", "spaces"].into_iter().flat_map(vectors).map(|vector| vec![bytes(&vector["hex"])]);
    let messages =
        vectors("messages").into_iter().map(|vector| items(&vector["frames"]).map(bytes).collect());
    for frames in values.chain(messages) {
        let header = &frames[0];
        for at in 0..header.len() {
            assert!(decode(&header[..at], frames[1..].to_vec(), Limits::MAX).is_err());
            for byte in [0, 1, 0x80, 0x90, 0xc0, 0xdd, 0xff, header[at] ^ 1] {
                let damaged = [&header[..at], &[byte], &header[at + 1..]].concat();
                if let Ok(mut value) = decode(&damaged, frames[1..].to_vec(), Limits::MAX) {
                    _ = Space::from_value(&value);
                    _ = infos::per_row(value.take("infos"), 2);
                }
            }
        }
    }
}

#[test]
fn both_forms_of_infos_say_the_same() {
    let lives = |n: i32| Value::Scalar(Array::new(&[], &[n]).unwrap());
    let by_row = vec![
        Value::map([("lives", lives(3))]),
        Value::map([]),
        Value::map([("lives", lives(1)), ("episode", Value::map([("end", "fell".into())]))]),
    ];
    let rows = |rows: &[i32]| ("rows", Value::List(rows.iter().map(|&row| row.into()).collect()));
    let end = Value::map([("end", Value::map([("values", vec!["fell".into()].into())]))]);
    let by_column = Value::map([
        ("lives", Value::map([rows(&[0, 2]), ("array", Array::new(&[2], &[3, 1]).unwrap().into())])),
        ("episode", Value::map([rows(&[2]), ("columns", end)])),
    ]);
    assert_eq!(infos::per_row(by_column, 3).unwrap(), by_row);
    assert_eq!(infos::per_row(by_row.clone().into(), 3).unwrap(), by_row);
}
