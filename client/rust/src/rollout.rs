//! The replies to `rollout`, joined along their axis of envs: section 7.21 of the protocol.

use std::ops::Range;

use crate::array::{Array, DType, Element};
use crate::error::{Error, Result};
use crate::infos;
use crate::space::Space;
use crate::value::Value;

/// What [`VectorEnv::rollout`](crate::VectorEnv::rollout) returns, for `T` steps of `n` envs.
///
/// In the flat vectors of `T * n` items, env `i` at step `t` has the index `t * n + i`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rollout {
    /// Columns in the observation space, with a further first axis of `T + 1`. The model saw `obs[t]`.
    pub obs: Value,
    /// Columns with a further first axis of `T`, as sampled. The envs got those of a Box clipped.
    pub actions: Value,
    /// The rewards, flat.
    pub rewards: Vec<f64>,
    /// Whether the episode reached a terminal state, flat.
    pub terminations: Vec<bool>,
    /// Whether the episode was cut short, flat.
    pub truncations: Vec<bool>,
    /// False where the step only reset the env, which ignored the action. Flat.
    pub valid: Vec<bool>,
    /// A map of the model's other outputs, each an array `[T, n, ...]`.
    pub outputs: Value,
    /// A map of the recurrent state before the first step, each an array `[n, ...]`.
    pub state: Value,
    /// The same, after the last step.
    pub next_state: Value,
    /// The return of each env's episode, before the first step.
    pub returns: Vec<f64>,
    /// The length of each env's episode, before the first step.
    pub lengths: Vec<i64>,
    /// For each step, one map per env.
    pub infos: Vec<Vec<Value>>,
}

/// Where one batch's reply belongs in the whole.
pub(crate) struct Part {
    pub steps: usize,
    pub envs: Range<usize>,
    pub num_envs: usize,
}

impl Rollout {
    pub(crate) fn empty() -> Self {
        Self {
            obs: Value::Nil,
            actions: Value::Nil,
            rewards: vec![],
            terminations: vec![],
            truncations: vec![],
            valid: vec![],
            outputs: Value::Nil,
            state: Value::Nil,
            next_state: Value::Nil,
            returns: vec![],
            lengths: vec![],
            infos: vec![],
        }
    }

    /// Checks a batch's reply and adds it. Batches must come in the order of their envs.
    pub(crate) fn add(&mut self, reply: &mut Value, part: &Part, obs: &Space, action: &Space) -> Result<()> {
        let (each_step, n) = (&[part.steps][..], part.envs.len());
        reply.field("rewards", |own| part.flat(&mut self.rewards, own, each_step))?;
        reply.field("terminations", |own| part.flat(&mut self.terminations, own, each_step))?;
        reply.field("truncations", |own| part.flat(&mut self.truncations, own, each_step))?;
        reply.field("valid", |own| part.flat(&mut self.valid, own, each_step))?;
        reply.field("returns", |own| part.flat(&mut self.returns, own, &[]))?;
        reply.field("lengths", |own| part.flat(&mut self.lengths, own, &[]))?;
        reply.field("obs", |own| part.columns(&mut self.obs, own, obs, part.steps + 1, false))?;
        reply.field("actions", |own| part.columns(&mut self.actions, own, action, part.steps, true))?;
        reply.field("outputs", |own| part.named(&mut self.outputs, own, each_step))?;
        reply.field("state", |own| part.named(&mut self.state, own, &[]))?;
        reply.field("next_state", |own| part.named(&mut self.next_state, own, &[]))?;
        let infos = match reply.take("infos") {
            Value::Nil => vec![Value::Nil; part.steps],
            Value::List(infos) if infos.len() == part.steps => infos,
            other => return Err(other.mismatch(&format!("a list of {}", part.steps)).within("infos")),
        };
        self.infos.resize(part.steps, Vec::new());
        for (whole, own) in self.infos.iter_mut().zip(infos) {
            whole.extend(infos::per_row(own, n).map_err(|error| error.within("infos"))?);
        }
        Ok(())
    }
}

/// In these methods `whole` starts empty or nil, and `before` is the shape before the axis of envs.
impl Part {
    fn flat<T: Element + Default>(&self, whole: &mut Vec<T>, own: &Value, before: &[usize]) -> Result<()> {
        let own = own.array()?;
        own.expect(T::DTYPE, &[before, &[self.envs.len()]].concat())?;
        whole.resize(before.iter().product::<usize>() * self.num_envs, T::default());
        for (all, own) in whole.chunks_mut(self.num_envs).zip(own.to_vec()?.chunks(self.envs.len())) {
            all[self.envs.clone()].copy_from_slice(own);
        }
        Ok(())
    }

    /// The first batch decides the dtype, and the shape after the axis of envs.
    fn array(&self, whole: &mut Value, own: &Array, before: &[usize]) -> Result<()> {
        let like = whole.as_array().unwrap_or(own);
        let (dtype, after) = (like.dtype(), like.shape().get(before.len() + 1..).unwrap_or_default());
        own.expect(dtype, &[before, &[self.envs.len()], after].concat())?;
        if *whole == Value::Nil {
            *whole = Array::zeros(dtype, [before, &[self.num_envs], after].concat())?.into();
        }
        let Value::Array(whole) = whole else { unreachable!("the first batch made it") };
        whole.fill(before.len(), self.envs.start, own);
        Ok(())
    }

    /// A map of arrays. The first batch decides the names.
    fn named(&self, whole: &mut Value, own: &Value, before: &[usize]) -> Result<()> {
        let given = own.entries()?;
        if *whole == Value::Nil {
            *whole = Value::Map(given.iter().map(|(name, _)| (name.clone(), Value::Nil)).collect());
        }
        let Value::Map(entries) = whole else { unreachable!("the first batch made it") };
        if given.len() != entries.len() {
            return Err(Error::protocol(format!("expected {} names, got {}", entries.len(), given.len())));
        }
        entries.iter_mut().try_for_each(|(name, whole)| {
            own.field(name.text()?, |own| self.array(whole, own.array()?, before))
        })
    }

    /// Columns with a further first axis of `count`. A `sampled` Box of integers has the model's dtype.
    fn columns(
        &self,
        whole: &mut Value,
        own: &Value,
        space: &Space,
        count: usize,
        sampled: bool,
    ) -> Result<()> {
        if let Some((dtype, shape)) = space.layout() {
            let own = own.array()?;
            let whole_numbers = |dtype: DType| dtype.is_integer() || dtype == DType::Bool;
            let unclipped = sampled && matches!(space, Space::Box { .. }) && whole_numbers(dtype);
            let dtype = if unclipped && whole_numbers(own.dtype()) { own.dtype() } else { dtype };
            own.expect(dtype, &[&[count, self.envs.len()], shape].concat())?;
            return self.array(whole, own, &[count]);
        }
        if *whole == Value::Nil {
            *whole = match space {
                Space::Dict(spaces) => {
                    Value::Map(spaces.iter().map(|(key, _)| (key.clone(), Value::Nil)).collect())
                }
                Space::Tuple(spaces) => vec![Value::Nil; spaces.len()].into(),
                _ => vec![Value::Nil; count].into(),
            };
        }
        match (space, whole) {
            (Space::Dict(spaces), Value::Map(entries)) => {
                for ((key, space), (_, whole)) in spaces.iter().zip(entries) {
                    let name = key.as_str().map_or_else(|| format!("{key:?}"), str::to_owned);
                    let own = own.entries()?.iter().find(|entry| entry.0 == *key);
                    let own = own.ok_or_else(|| Error::protocol(format!("{name} is missing")))?;
                    self.columns(whole, &own.1, space, count, sampled)
                        .map_err(|error| error.within(&name))?;
                }
            }
            (Space::Tuple(spaces), Value::List(items)) => {
                for ((space, whole), own) in spaces.iter().zip(items).zip(own.list_of(spaces.len())?) {
                    self.columns(whole, own, space, count, sampled)?;
                }
            }
            (_, Value::List(steps)) => {
                for (whole, own) in steps.iter_mut().zip(own.list_of(count)?) {
                    space.append(whole, space.columns(own.clone(), self.envs.len())?);
                }
            }
            _ => unreachable!("the first batch made it"),
        }
        Ok(())
    }
}
