//! Rolls out a random policy or an ONNX model on some workers. A seed gives the same rollout on any layout.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};
use zmqvec::{Array, DType, Element, ErrorKind, Rollout, Space, Value, VectorEnv};

const USAGE: &str = "usage: rollout ADDR[,ADDR...] [--env NAME] [--num-envs N] [--steps N] [--seed S]
               [--timeout SECONDS] [--connect-timeout SECONDS] [--keys DIR] [--render] [--json]
               [--policy MODEL.onnx]

--policy has the workers run this model, 128 steps at a time, in place of random actions.
--json prints one line for the reset and one for each step or rollout, or for the error that ends the run.
--render adds a last line with each env's picture.";
const ROLLOUT_STEPS: u64 = 128;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    let mut args = pico_args::Arguments::from_env();
    if args.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    let as_json = args.contains("--json");
    let Err(error) = run(args, as_json) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    if as_json && let Some(error) = error.downcast_ref::<zmqvec::Error>() {
        let (kind, detail) = match &error.kind {
            ErrorKind::Env { type_name, .. } => ("Env".into(), Some(type_name)),
            ErrorKind::Refused { code } => ("Refused".into(), Some(code)),
            kind => (format!("{kind:?}"), None),
        };
        let (worker, env_ids) = (&error.worker, &error.env_ids);
        println!("{}", json!({"error": kind, "detail": detail, "worker": worker, "env_ids": env_ids}));
    }
    ExitCode::FAILURE
}

fn run(mut args: pico_args::Arguments, as_json: bool) -> Result<()> {
    let seconds = |text: &str| -> Result<Duration> { Ok(Duration::try_from_secs_f64(text.parse()?)?) };
    let env: Option<String> = args.opt_value_from_str("--env")?;
    let keys: Option<String> = args.opt_value_from_str("--keys")?;
    let num_envs = args.opt_value_from_str("--num-envs")?;
    let steps: u64 = args.opt_value_from_str("--steps")?.unwrap_or(1000);
    let seed = args.opt_value_from_str("--seed")?.unwrap_or(0);
    let timeout = args.opt_value_from_fn("--timeout", seconds)?;
    let connect_timeout = args.opt_value_from_fn("--connect-timeout", seconds)?;
    let model: Option<String> = args.opt_value_from_str("--policy")?;
    let read = |path| std::fs::read(&path).map_err(|error| format!("cannot read the model {path}: {error}"));
    let model = model.map(read).transpose()?;
    let render = args.contains("--render");
    let rest = args.finish();
    let [addresses] = rest.as_slice() else { return Err(USAGE.into()) };

    let mut builder = VectorEnv::builder(addresses.to_string_lossy().split(',')).seed(seed);
    if let Some(env) = env {
        builder = builder.env(env);
    }
    if let Some(keys) = keys {
        builder = builder.keys(keys);
    }
    if let Some(num_envs) = num_envs {
        builder = builder.num_envs(num_envs);
    }
    if let Some(timeout) = timeout {
        builder = builder.timeout(timeout);
    }
    if let Some(timeout) = connect_timeout {
        builder = builder.connect_timeout(timeout);
    }
    if render {
        builder = builder.kwarg("render_mode", "rgb_array");
    }
    let mut envs = builder.connect()?;
    let (n, space) = (envs.num_envs(), envs.single_action_space().clone());
    let mut out = std::io::stdout().lock();

    let reset = envs.reset(None)?;
    if as_json {
        writeln!(out, "{}", json!({"obs": to_json(&reset.obs)?, "infos": list(&reset.infos)?}))?;
    }
    let (mut policy, mut reward, mut episodes, start) = (Policy(seed), 0.0, 0, Instant::now());
    let mut count = |rewards: &[f64], terminations: &[bool], truncations: &[bool]| {
        reward += rewards.iter().sum::<f64>();
        episodes += terminations.iter().zip(truncations).filter(|&(&a, &b)| a || b).count();
    };
    if let Some(model) = model {
        for taken in (0..steps).step_by(ROLLOUT_STEPS as usize) {
            let rollout = envs.rollout(&model, ROLLOUT_STEPS.min(steps - taken) as usize)?;
            count(&rollout.rewards, &rollout.terminations, &rollout.truncations);
            if as_json {
                writeln!(out, "{}", rollout_to_json(rollout)?)?;
            }
        }
    } else {
        for _ in 0..steps {
            let actions = policy.act(&space, n)?;
            let step = envs.step(actions.clone())?;
            count(&step.rewards, &step.terminations, &step.truncations);
            if as_json {
                let line = json!({
                    "actions": to_json(&actions)?,
                    "obs": to_json(&step.obs)?,
                    "rewards": step.rewards.into_iter().map(float).collect::<Json>(),
                    "terminations": step.terminations,
                    "truncations": step.truncations,
                    "infos": list(&step.infos)?,
                });
                writeln!(out, "{line}")?;
            }
        }
    }
    let rate = steps as f64 * n as f64 / start.elapsed().as_secs_f64();
    if !as_json {
        writeln!(out, "{n} envs, {steps} steps: {episodes} episodes, reward {reward}, {rate:.0} steps/s")?;
    }
    if render {
        writeln!(out, "{}", json!({"frames": list(&envs.render()?)?}))?;
    }
    for warning in envs.take_warnings() {
        eprintln!("warning: {warning}");
    }
    Ok(envs.close()?)
}

fn rollout_to_json(rollout: Rollout) -> Result<Json> {
    Ok(json!({
        "obs": to_json(&rollout.obs)?,
        "actions": to_json(&rollout.actions)?,
        "rewards": rollout.rewards.into_iter().map(float).collect::<Json>(),
        "terminations": rollout.terminations,
        "truncations": rollout.truncations,
        "valid": rollout.valid,
        "outputs": to_json(&rollout.outputs)?,
        "state": to_json(&rollout.state)?,
        "next_state": to_json(&rollout.next_state)?,
        "returns": rollout.returns.into_iter().map(float).collect::<Json>(),
        "lengths": rollout.lengths,
        "infos": rollout.infos.iter().map(|infos| list(infos)).collect::<Result<Json>>()?,
    }))
}

/// Uniform random actions from a SplitMix64 generator.
struct Policy(u64);

impl Policy {
    /// A number in `[0, 1)`.
    fn uniform(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ (z >> 31)) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Columns of `n` actions.
    fn act(&mut self, space: &Space, n: usize) -> Result<Value> {
        // For each item of one action, the start and the end of its range.
        let ranges: Vec<(f64, f64)> = match space {
            Space::Discrete { n, start, .. } => vec![(*start as f64, *start as f64 + *n as f64)],
            Space::MultiBinary { shape } => vec![(0.0, 2.0); shape.iter().product()],
            Space::MultiDiscrete { nvec, start } => {
                floats(start)?.into_iter().zip(floats(nvec)?).map(|(start, n)| (start, start + n)).collect()
            }
            Space::Box { low, high, .. } => {
                let past = if low.dtype().is_integer() { 1.0 } else { 0.0 };
                let finite = |(low, high): (f64, f64)| {
                    let low = if low.is_finite() { low } else { high.min(1.0) - 2.0 };
                    (low, if high.is_finite() { high + past } else { low + 2.0 })
                };
                floats(low)?.into_iter().zip(floats(high)?).map(finite).collect()
            }
            Space::Tuple(spaces) => {
                return spaces.iter().map(|space| self.act(space, n)).collect::<Result<_>>().map(Value::List);
            }
            Space::Dict(spaces) => {
                let entries = spaces.iter().map(|(key, space)| Ok((key.clone(), self.act(space, n)?)));
                return entries.collect::<Result<_>>().map(Value::Map);
            }
            _ => return Err(format!("this policy cannot act in {space:?}").into()),
        };
        let (dtype, shape) = space.layout().ok_or("expected a space of arrays")?;
        let mut data = Vec::new();
        for (start, end) in ranges.repeat(n) {
            let x = start + self.uniform() * (end - start);
            match dtype {
                DType::Float32 => data.extend((x as f32).to_le_bytes()),
                DType::Float64 => data.extend(x.to_le_bytes()),
                _ if dtype.is_integer() => data.extend(&(x.floor() as i128).to_le_bytes()[..dtype.size()]),
                _ => return Err(format!("this policy cannot make {dtype} actions").into()),
            }
        }
        Ok(Array::from_bytes(dtype, &[&[n], shape].concat(), data)?.into())
    }
}

fn floats(array: &Array) -> Result<Vec<f64>> {
    let items = items(array).ok_or_else(|| format!("this policy cannot read {} bounds", array.dtype()))?;
    // Infinite bounds are strings, and the rest numbers.
    items.iter().map(|item| Ok(item.to_string().trim_matches('"').parse()?)).collect()
}

/// The items of an array, if Rust has a type for them.
fn items(array: &Array) -> Option<Vec<Json>> {
    fn each<T: Element>(array: &Array, convert: fn(T) -> Json) -> Option<Vec<Json>> {
        Some(array.to_vec().ok()?.into_iter().map(convert).collect())
    }
    match array.dtype() {
        DType::Bool => each::<bool>(array, Json::from),
        DType::Int8 => each::<i8>(array, Json::from),
        DType::Int16 => each::<i16>(array, Json::from),
        DType::Int32 => each::<i32>(array, Json::from),
        DType::Int64 => each::<i64>(array, Json::from),
        DType::Uint8 => each::<u8>(array, Json::from),
        DType::Uint16 => each::<u16>(array, Json::from),
        DType::Uint32 => each::<u32>(array, Json::from),
        DType::Uint64 => each::<u64>(array, Json::from),
        DType::Float32 => each::<f32>(array, |x| float(x.into())),
        DType::Float64 => each::<f64>(array, float),
        DType::Float16 | DType::Complex64 | DType::Complex128 => None,
    }
}

/// JSON has no infinities and no NaN, so those are strings.
fn float(x: f64) -> Json {
    if x.is_finite() { x.into() } else { x.to_string().into() }
}

fn list(values: &[Value]) -> Result<Json> {
    values.iter().map(to_json).collect()
}

/// An array is `{"dtype", "shape", "items"}`, with flat items that read back to the same bits. For float16 and
/// complex numbers it has `bytes` instead.
fn to_json(value: &Value) -> Result<Json> {
    Ok(match value {
        Value::Nil => Json::Null,
        Value::Bool(flag) => json!(flag),
        Value::Int(n) => json!(n),
        Value::Float(x) => float(*x),
        Value::Str(text) => json!(text),
        Value::Bytes(bytes) | Value::BigInt(bytes) => json!({"bytes": bytes}),
        Value::List(values) | Value::Tuple(values) | Value::Objects { items: values, .. } => list(values)?,
        Value::Graph(parts) => list(parts.as_slice())?,
        Value::Space(map) | Value::Generator(map) => to_json(map)?,
        Value::Map(entries) => {
            let name = |key: &Value| -> Result<String> {
                Ok(key.as_str().map_or(to_json(key)?.to_string(), str::to_owned))
            };
            entries.iter().map(|(key, value)| Ok((name(key)?, to_json(value)?))).collect::<Result<_>>()?
        }
        Value::Array(array) | Value::Scalar(array) => {
            let (dtype, shape) = (array.dtype().to_string(), array.shape());
            match items(array) {
                Some(items) => json!({"dtype": dtype, "shape": shape, "items": items}),
                None => json!({"dtype": dtype, "shape": shape, "bytes": array.as_bytes()}),
            }
        }
    })
}
