//! The vector env against workers that behave, and workers that do not.

use std::time::{Duration, Instant};

use super::fake::{Fake, error, ints, op, send};
use crate::{Array, Builder, ErrorKind, Remote, Space, Value, VectorEnv};

const SHORT: Duration = Duration::from_millis(600);
/// Far below the default timeouts.
const PROMPT: Duration = Duration::from_secs(5);

pub(super) fn builder(fakes: &[&Fake]) -> Builder {
    VectorEnv::builder(fakes.iter().map(|fake| &fake.address))
}

pub(super) fn started(builder: Builder) -> VectorEnv {
    let mut envs = builder.connect().unwrap();
    envs.reset(Some(0)).unwrap();
    envs
}

fn sizes(fake: &Fake) -> Vec<usize> {
    fake.requests("open", 0).iter().map(|open| open.field("num_envs", Value::integer).unwrap()).collect()
}

/// A worker with `features` whose first step gets `spoil`'s answer.
fn first_step(
    features: &'static [&str],
    spoil: impl FnOnce(Value) -> Option<Vec<u8>> + Send + 'static,
) -> Fake {
    let mut spoil = Some(spoil);
    Fake::new(move |mut reply| {
        if op(&reply) == "hello" {
            reply.set("features", features.iter().map(|&name| name.into()).collect::<Vec<_>>());
        }
        match spoil.take_if(|_| op(&reply) == "step") {
            Some(spoil) => spoil(reply),
            None => send(&reply),
        }
    })
}

#[test]
fn envs_are_split_by_cores_within_limits_and_keep_their_order() {
    let (one, four) = (Fake::plain(), Fake::with("hello", "cores", 4.into()));
    let mut envs = builder(&[&one, &four]).num_envs(12).connect().unwrap();
    assert_eq!((sizes(&one), sizes(&four)), (vec![2, 2], vec![2, 2, 2, 2]));
    let count = |from: i64, by: i64| (0..12).map(|i| from + by * i).collect::<Vec<_>>();
    assert_eq!(envs.reset(Some(100)).unwrap().obs, ints(&count(100, 1)));
    assert_eq!(envs.step(ints(&count(0, 1))).unwrap().obs, ints(&count(100, 2)));
    assert_eq!(envs.render().unwrap(), count(100, 2).into_iter().map(Value::from).collect::<Vec<_>>());
    drop(envs);
    assert_eq!((one.requests("close", 0).len(), four.requests("close", 0).len()), (2, 4));
    let full = builder(&[&one, &four]).num_envs(17).connect().unwrap_err();
    assert_eq!(full.kind, ErrorKind::Refused { code: "full".into() });
}

#[test]
fn envs_that_need_a_process_each_get_one_unless_they_may_share() {
    let alone =
        Value::map([("cause", "one world".into()), ("max_batches", 3.into()), ("max_shared_envs", 3.into())]);
    let mut learnt = false;
    let fake = Fake::new(move |mut reply| {
        if op(&reply) == "open" && !learnt {
            learnt = true;
            let mut refusal = error("unsupported");
            refusal.set("alone", alone.clone());
            reply.set("error", refusal);
        } else if op(&reply) == "hello" && learnt {
            let mut entry = Value::map([("name", "Sum".into()), ("num_envs", 2.into())]);
            entry.set("max_batch_envs", 1);
            entry.set("alone", alone.clone());
            reply.set("envs", vec![entry]);
        }
        send(&reply)
    });
    let mut envs = started(builder(&[&fake]).num_envs(3));
    assert_eq!(envs.step(ints(&[1, 1, 1])).unwrap().obs, ints(&[1, 2, 3]));
    assert_eq!(sizes(&fake), [3, 1, 1, 1]);

    let full = builder(&[&fake]).num_envs(4).connect().unwrap_err().to_string();
    assert!(full.contains("one world") && full.contains("share(true)"), "{full}");
    started(builder(&[&fake]).num_envs(4).share(true));
    assert_eq!(sizes(&fake)[4..], [2, 2]);
    assert_eq!(fake.requests("open", 6)[5].get("share"), Some(&true.into()));
}

#[test]
fn a_worker_may_get_no_envs() {
    let (a, b) = (Fake::plain(), Fake::plain());
    let mut envs = started(builder(&[&a, &b]).num_envs(1));
    assert_eq!(envs.step(ints(&[5])).unwrap().obs, ints(&[5]));
    assert!(sizes(&b).is_empty());
}

#[test]
fn configured_seeds_serve_the_first_reset_that_names_none() {
    let (a, b) = (Fake::plain(), Fake::plain());
    let builder = VectorEnv::builder([Remote::new(&a.address).seed(1000), Remote::new(&b.address)]).seed(10);
    let mut envs = builder.clone().connect().unwrap();
    assert_eq!(envs.reset(None).unwrap().obs, ints(&[1000, 1001, 12, 13]));
    assert_eq!(envs.reset(None).unwrap().obs, ints(&[-1; 4]));
    assert_eq!(builder.connect().unwrap().reset(Some(5)).unwrap().obs, ints(&[5, 6, 7, 8]));
}

#[test]
fn nested_columns_are_split_and_joined_by_row() {
    let discrete = Space::Discrete { n: 9, start: 0, dtype: crate::DType::Int64 };
    let text = Space::Text { min_length: 1, max_length: 1, charset: "abc".into() };
    let space =
        Space::Dict(vec![("z".into(), Space::Tuple(vec![discrete.clone(), text])), ("a".into(), discrete)]);
    let z = Value::List(vec![ints(&[1, 2, 3]), Value::List(["a", "b", "c"].map(Value::from).into())]);
    let columns = space.columns(Value::map([("a", ints(&[4, 5, 6])), ("z", z)]), 3).unwrap();
    let last = space.rows(&columns, &(2..3));
    let z = Value::List(vec![ints(&[3]), vec!["c".into()].into()]);
    assert_eq!(last, Value::map([("z", z), ("a", ints(&[6]))]));
    let mut joined = space.rows(&columns, &(0..2));
    space.append(&mut joined, last);
    assert_eq!(joined, columns);
}

#[test]
fn a_callers_mistake_sends_nothing_and_breaks_nothing() {
    let fake = Fake::plain();
    let mut envs = builder(&[&fake]).processes(2).connect().unwrap();
    assert_eq!(envs.step(ints(&[1, 1])).unwrap_err().kind, ErrorKind::Invalid);
    envs.reset(Some(0)).unwrap();
    let too_big = Value::map([("x", Value::Bytes(vec![0; 5000]))]);
    for mistake in [
        envs.step(ints(&[1])).unwrap_err(),
        envs.step(Array::new(&[2], &[1i32, 1]).unwrap()).unwrap_err(),
        envs.reset(Some(u64::MAX)).unwrap_err(),
        envs.reset_each(&[None], &[Value::Nil]).unwrap_err(),
        envs.reset_each(&[None, None], &[Value::Nil, too_big]).unwrap_err(),
        builder(&[]).connect().unwrap_err(),
        builder(&[&fake]).num_envs(0).connect().unwrap_err(),
        builder(&[&fake]).timeout(Duration::ZERO).connect().unwrap_err(),
        builder(&[&fake]).keys(env!("CARGO_MANIFEST_DIR")).connect().unwrap_err(),
        VectorEnv::builder(["http://127.0.0.1"]).connect().unwrap_err(),
        VectorEnv::builder(["127.0.0.1:port"]).connect().unwrap_err(),
    ] {
        assert_eq!(mistake.kind, ErrorKind::Invalid, "{mistake}");
    }
    assert_eq!(envs.step(ints(&[1, 1])).unwrap().obs, ints(&[1, 2]));
}

#[test]
fn a_malformed_reply_is_a_protocol_error_that_names_the_worker() {
    let column = |fields: Value| Value::map([("key", fields)]);
    let values = || ("values", Value::List(vec![1.into()]));
    let no_such_env = Value::map([("code", "env_error".into()), ("envs", vec![2.into()].into())]);
    let cases = [
        ("hello", "cores", 0.into()),
        ("hello", "envs", vec![].into()),
        ("hello", "limits", Value::Nil),
        ("hello", "v", 2.into()),
        ("open", "action_space", "Discrete".into()),
        ("reset", "obs", Value::Nil),
        ("reset", "id", Value::Nil),
        ("step", "op", "reset".into()),
        ("step", "obs", ints(&[1, 2, 3])),
        ("step", "rewards", ints(&[1, 1])),
        ("step", "truncations", Array::new(&[1], &[true]).unwrap().into()),
        ("step", "infos", vec![Value::map([])].into()),
        ("step", "infos", vec![1.into(), 2.into()].into()),
        ("step", "infos", column(ints(&[1]))),
        ("step", "infos", column(Array::new(&[], &[1]).unwrap().into())),
        ("step", "infos", column(Value::map([values()]))),
        ("step", "infos", column(Value::map([("rows", vec![2.into()].into()), values()]))),
        ("step", "error", "text".into()),
        ("step", "error", no_such_env),
        ("render", "frames", vec![].into()),
    ];
    for (name, field, value) in cases {
        let fake = Fake::with(name, field, value);
        let run = builder(&[&fake]).connect().and_then(|mut envs| {
            envs.reset(None)?;
            envs.step(ints(&[0, 0]))?;
            envs.render()
        });
        let error = run.expect_err(field);
        assert_eq!(
            (&error.kind, error.worker.as_ref()),
            (&ErrorKind::Protocol, Some(&fake.address)),
            "{error}"
        );
    }
}

#[test]
fn reset_recovers_from_garbage() {
    for garbage in [&b""[..], b"\xc1", b"\x01", b"\x80", b"\xdf\xff\xff\xff\xff"] {
        let fake = first_step(&[], |_| Some(garbage.to_vec()));
        let mut envs = started(builder(&[&fake]));
        assert_eq!(envs.step(ints(&[1, 1])).unwrap_err().kind, ErrorKind::Protocol);
        envs.reset(Some(4)).unwrap();
        assert_eq!(envs.step(ints(&[1, 1])).unwrap().obs, ints(&[5, 6]));
    }
}

#[test]
fn an_env_error_names_the_env_in_the_whole_vector_and_keeps_the_batch() {
    let bad = first_step(&[], |mut reply| {
        let mut error = error("env_error");
        error.set("envs", vec![1.into()]);
        error.set("type", "KeyError");
        reply.set("error", error);
        send(&reply)
    });
    let good = Fake::plain();
    let mut envs = started(builder(&[&good, &bad]));
    let error = envs.step(ints(&[1; 4])).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Env { type_name: "KeyError".into(), traceback: "".into() });
    assert_eq!(
        error.to_string(),
        format!("worker {}, envs [3]: env_error: on purpose \\u{{1b}}[2J", bad.address)
    );
    assert_eq!(envs.step(ints(&[1; 4])).unwrap_err().kind, ErrorKind::Invalid);
    envs.reset(Some(0)).unwrap();
    assert_eq!(envs.step(ints(&[1; 4])).unwrap().obs, ints(&[1, 2, 3, 4]));
    assert_eq!(sizes(&bad), [2]);
}

#[test]
fn a_refused_open_closes_what_the_other_workers_opened() {
    let (good, bad) = (Fake::plain(), Fake::with("open", "error", error("a_future_code")));
    let error = builder(&[&good, &bad]).connect().unwrap_err();
    assert_eq!(error.kind, ErrorKind::Refused { code: "a_future_code".into() });
    assert_eq!(good.requests("close", 0).len(), 1);
}

#[test]
fn workers_with_different_spaces_are_refused() {
    let space = Value::map([("type", "Discrete".into()), ("n", 2.into())]);
    let (a, b) = (Fake::plain(), Fake::with("open", "action_space", space));
    let error = builder(&[&a, &b]).connect().unwrap_err();
    assert_eq!((error.kind, error.env_ids), (ErrorKind::Invalid, vec![2, 3]));
}

#[test]
fn a_workers_own_timeout_holds_and_reset_replaces_only_its_batch() {
    let (good, silent) = (Fake::plain(), first_step(&[], |_| None));
    let remotes = [Remote::new(&good.address), Remote::new(&silent.address).timeout(SHORT)];
    let mut envs = started(VectorEnv::builder(remotes).timeout(Duration::MAX));
    let start = Instant::now();
    let error = envs.step(ints(&[1; 4])).unwrap_err();
    assert!((SHORT..PROMPT).contains(&start.elapsed()));
    assert_eq!((error.kind, error.env_ids), (ErrorKind::Timeout, vec![2, 3]));
    assert_eq!(silent.requests("step", 0).len(), 1, "a worker without `resend` would step twice");
    envs.reset(Some(10)).unwrap();
    assert_eq!(envs.step(ints(&[1; 4])).unwrap().obs, ints(&[11, 12, 13, 14]));
    assert_eq!((sizes(&good), sizes(&silent)), (vec![2], vec![2, 2]));
    assert_eq!(silent.requests("close", 1)[0].get("force"), Some(&true.into()));
}

#[test]
fn a_step_that_resets_an_env_gets_the_reset_timeout() {
    let mut steps = 0;
    let fake = Fake::new(move |mut reply| {
        steps += usize::from(op(&reply) == "step");
        reply.set("terminations", Array::new(&[2], &[false, true]).unwrap());
        send(&reply).filter(|_| steps < 2 || op(&reply) != "step")
    });
    let mut envs = started(builder(&[&fake]).reset_timeout(SHORT));
    envs.step(ints(&[1, 1])).unwrap();
    assert_eq!(envs.step(ints(&[1, 1])).unwrap_err().message, "no reply to step within 600ms");
}

#[test]
fn a_lost_reply_is_fetched_again_from_a_worker_with_resend() {
    let fake = first_step(&["resend"], |_| None);
    let mut envs = started(builder(&[&fake]).timeout(Duration::from_secs(3)));
    assert_eq!(envs.step(ints(&[1, 1])).unwrap().obs, ints(&[1, 2]));
    assert_eq!(envs.step(ints(&[1, 1])).unwrap().obs, ints(&[2, 3]));
}

#[test]
fn a_dead_worker_is_noticed_while_another_hangs() {
    let (silent, dying) = (first_step(&[], |_| None), first_step(&["resend"], |_| None));
    let mut envs = started(builder(&[&silent, &dying]));
    let killer = std::thread::spawn(move || drop(dying.requests("step", 1)));
    let start = Instant::now();
    let error = envs.step(ints(&[1; 4])).unwrap_err();
    assert_eq!((error.kind, error.env_ids), (ErrorKind::WorkerLost, vec![2, 3]));
    drop(envs);
    assert!(start.elapsed() < PROMPT);
    killer.join().unwrap();
}

#[test]
fn reset_goes_on_with_a_restarted_worker() {
    let path = std::env::temp_dir().join(format!("zmqvec-rs-{}", std::process::id()));
    let address = format!("ipc://{}", path.display());
    let first = Fake::at(&address, |reply| send(&reply));
    let mut envs = started(builder(&[&first]));
    drop(first);
    let _second = Fake::at(&address, |reply| send(&reply));
    assert_eq!(envs.step(ints(&[1, 1])).unwrap_err().kind, ErrorKind::WorkerLost);
    envs.reset(Some(7)).unwrap();
    assert_eq!(envs.step(ints(&[1, 1])).unwrap().obs, ints(&[8, 9]));
    envs.close().unwrap();
    _ = std::fs::remove_file(path);
}

#[test]
fn connecting_to_a_silent_worker_times_out() {
    let fake = Fake::new(|_| None);
    let start = Instant::now();
    assert_eq!(builder(&[&fake]).connect_timeout(SHORT).connect().unwrap_err().kind, ErrorKind::Timeout);
    assert!((SHORT..PROMPT).contains(&start.elapsed()));
}

#[test]
fn a_worker_with_keys_refuses_a_client_without() {
    let worker = zmq::Context::new().socket(zmq::ROUTER).unwrap();
    worker.set_curve_server(true).unwrap();
    worker.set_curve_secretkey(&zmq::CurveKeyPair::new().unwrap().secret_key).unwrap();
    worker.bind("tcp://127.0.0.1:0").unwrap();
    let error = VectorEnv::builder([worker.get_last_endpoint().unwrap().unwrap()]).connect().unwrap_err();
    assert_eq!(error.kind, ErrorKind::Refused { code: "unauthorized".into() });
}

#[test]
fn a_port_forwarder_that_hangs_up_is_waited_for() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let error = VectorEnv::builder([address]).connect_timeout(3 * SHORT).connect().unwrap_err();
    assert_eq!(error.kind, ErrorKind::Timeout);
}

#[test]
fn leases_are_renewed_while_the_caller_does_nothing() {
    let fake = first_step(&["lease"], |_| None);
    let _envs = builder(&[&fake]).processes(2).connect().unwrap();
    let opened: Vec<_> = fake.requests("open", 2).iter_mut().map(|open| open.take("batch")).collect();
    assert_eq!(fake.requests("renew", 3)[2].get("batches"), Some(&opened.into()));
}

#[test]
fn warnings_are_handed_over_once() {
    let fake = Fake::with("reset", "warnings", vec!["careful\x07".into()].into());
    let mut envs = started(builder(&[&fake]));
    assert_eq!(envs.take_warnings(), [format!("worker {}: careful\\u{{7}}", fake.address)]);
    assert!(envs.take_warnings().is_empty());
}

#[test]
fn libzmq_has_curve() {
    assert_eq!(zmq::has("curve"), Some(true));
}
