use proptest::prelude::*;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

fn identity(name: &str, path: &Path) -> Identity {
    Identity { plugin_type: "T".into(), name: name.into(), endpoint: path.into(), versions: Vec::new() }
}

fn failure(kind: FailureKind) -> Outcome {
    Outcome::Failed(Failure { kind, error: "fault".into() })
}

fn state(reconcile_on_event: bool, order_by_name: bool) -> State {
    let options = Options {
        reconcile_on_event,
        order_by_name,
        initial_backoff: SECOND,
        refuse_after: 3 * SECOND,
        ..Options::default()
    };
    State::new(&options)
}

/// Plays steps such as `found a`, and returns the tasks and cancellations. A pass takes a second.
fn play(mut state: State, history: &str) -> String {
    let mut now = Instant::now();
    let mut seen = Vec::new();
    for step in history.split(", ") {
        let words: Vec<_> = step.split(' ').collect();
        let finished = |path: &str, outcome| Input::Finished(path.into(), outcome);
        let input = match words[..] {
            ["found", path] => Input::Found(path.into(), Generation::next()),
            ["gone", path] => Input::Gone(path.into()),
            [path, "is", name] => finished(path, Outcome::Answered(identity(name, path.as_ref()))),
            [path, "registered"] => finished(path, Outcome::Registered),
            [path, "deregistered"] => finished(path, Outcome::Deregistered),
            [path, "failed"] => finished(path, failure(FailureKind::Handshake)),
            [path, "faltered"] => finished(path, failure(FailureKind::Temporary)),
            ["handler", plugin_type] => Input::HandlerAdded(plugin_type.into()),
            ["pass"] => {
                now += SECOND;
                seen.push("|".to_owned());
                Input::Pass
            }
            _ => panic!("unknown step {step:?}"),
        };
        for effect in state.step(input, now) {
            let (verb, path) = match effect {
                Effect::Start(path, Task::GetInfo) => ("ask", path),
                Effect::Start(path, Task::Register { last_chance: false, .. }) => ("register", path),
                Effect::Start(path, Task::Register { last_chance: true, .. }) => ("last-chance", path),
                Effect::Start(path, Task::Deregister(_)) => ("deregister", path),
                Effect::Cancel(path) => ("cancel", path),
                Effect::Emit(_) => continue,
            };
            seen.push(format!("{verb}:{}", path.display()));
        }
    }
    seen.join(" ")
}

#[test]
fn socket_histories() {
    let cases = [
        ("a slow plugin is asked once", "found a, pass, pass", "ask:a | |"),
        ("a registered plugin is left alone", "found a, a is x, a registered, pass", "ask:a register:a |"),
        ("waits double", "found a, a failed, pass, a failed, pass, pass", "ask:a | ask:a | | ask:a"),
        ("a new socket owes no wait", "found a, a failed, found a", "ask:a ask:a"),
        ("removal cancels once", "found a, gone a, pass, a failed, pass", "ask:a cancel:a | |"),
        ("a stale answer is dropped", "found a, found a, a is x", "ask:a cancel:a ask:a"),
        (
            "a stale registration is undone first",
            "found a, a is x, found a, a registered, a deregistered",
            "ask:a register:a cancel:a deregister:a ask:a",
        ),
        (
            "one name goes in order, and others pass it",
            "found a, found b, found c, a is x, b is x, c is y, pass, a registered",
            "ask:a ask:b ask:c register:a register:c | register:b",
        ),
        (
            "a lasting fault gets a last chance",
            "found a, a is x, a faltered, pass, a is x, a faltered, pass, pass, a is x",
            "ask:a register:a | ask:a register:a | | ask:a last-chance:a",
        ),
        (
            "a new handler ends the wait of its type alone",
            "found a, a is x, a failed, handler U, handler T",
            "ask:a register:a ask:a",
        ),
        (
            "a refusal that a new handler overtook costs no wait, once",
            "found a, a is x, handler T, a failed, a is x, a failed",
            "ask:a register:a ask:a register:a",
        ),
    ];
    for (name, history, want) in cases {
        assert_eq!(play(state(true, true), history), want, "{name}");
    }
}

#[test]
fn without_events_a_pass_does_all_the_work_and_deregisters_first() {
    let history = "found b, pass, b is x, b registered, found a, gone b, pass";
    assert_eq!(play(state(false, true), history), "| ask:b register:b | deregister:b ask:a");
}

#[derive(Clone, Debug)]
enum Move {
    Create { socket: u8, name: u8 },
    Remove { socket: u8 },
    Finish { task: usize, fault: Option<FailureKind> },
    Pass { seconds: u32 },
}

fn any_move() -> impl Strategy<Value = Move> {
    let kinds = vec![FailureKind::Handshake, FailureKind::Temporary, FailureKind::Refused];
    let fault = prop::option::weighted(0.25, prop::sample::select(kinds));
    prop_oneof![
        2 => (0..4u8, 0..2u8).prop_map(|(socket, name)| Move::Create { socket, name }),
        1 => (0..4u8).prop_map(|socket| Move::Remove { socket }),
        6 => (0..4usize, fault).prop_map(|(task, fault)| Move::Finish { task, fault }),
        1 => (0..3u32).prop_map(|seconds| Move::Pass { seconds }),
    ]
}

/// Sockets, pools and a handler, which check each effect as it comes.
struct World {
    state: State,
    by_name: bool,
    now: Instant,
    sockets: BTreeMap<PathBuf, (Generation, Identity)>,
    /// Each task, with the plugin that it is about.
    running: Vec<(PathBuf, Task, Identity)>,
    handler_holds: BTreeMap<PathBuf, (Generation, Identity)>,
    announced: i32,
}

impl World {
    fn play(&mut self, next: Move) {
        let input = match next {
            Move::Create { socket, name } => {
                let path = PathBuf::from(socket.to_string());
                let generation = Generation::next();
                self.sockets.insert(path.clone(), (generation, identity(&name.to_string(), &path)));
                Input::Found(path, generation)
            }
            Move::Remove { socket } => {
                self.sockets.remove(Path::new(&socket.to_string()));
                Input::Gone(socket.to_string().into())
            }
            Move::Finish { .. } if self.running.is_empty() => return,
            Move::Finish { task, fault } => self.finish(task % self.running.len(), fault),
            Move::Pass { seconds } => {
                self.now += seconds * SECOND;
                Input::Pass
            }
        };
        for effect in self.state.step(input, self.now) {
            self.check(effect);
        }
        assert_eq!(
            usize::try_from(self.announced),
            Ok(self.handler_holds.len()),
            "events tell another story"
        );
    }

    fn finish(&mut self, index: usize, fault: Option<FailureKind>) -> Input {
        let (path, task, plugin) = self.running.remove(index);
        let outcome = match (task, fault) {
            (Task::Deregister(_), _) => {
                self.handler_holds.remove(&path);
                fault.map_or(Outcome::Deregistered, failure)
            }
            (_, Some(kind)) => failure(kind),
            (Task::GetInfo, None) => Outcome::Answered(plugin),
            (Task::Register { generation, .. }, None) => {
                self.handler_holds.insert(path.clone(), (generation, plugin));
                Outcome::Registered
            }
        };
        Input::Finished(path, outcome)
    }

    fn check(&mut self, effect: Effect) {
        match effect {
            Effect::Start(path, task) => {
                assert!(self.running.iter().all(|(other, ..)| *other != path), "two tasks for one socket");
                let held = self.handler_holds.get(&path);
                let plugin = match &task {
                    Task::GetInfo => self.sockets[&path].1.clone(),
                    Task::Register { identity, .. } | Task::Deregister(identity) => identity.clone(),
                };
                if matches!(task, Task::Deregister(_)) {
                    assert_eq!(
                        held.map(|(_, identity)| identity),
                        Some(&plugin),
                        "deregisters another plugin"
                    );
                    assert_ne!(held, self.sockets.get(&path), "deregisters a plugin that is wanted");
                } else {
                    assert_eq!(held, None, "registers before deregistering");
                }
                let same_name = |(_, other, about): &(_, Task, Identity)| {
                    *other != Task::GetInfo && about.name == plugin.name
                };
                assert!(
                    task == Task::GetInfo || !self.by_name || !self.running.iter().any(same_name),
                    "two calls for one name"
                );
                self.running.push((path, task, plugin));
            }
            Effect::Emit(Event::PluginRegistered(_)) => self.announced += 1,
            Effect::Emit(Event::PluginDeregistered(_)) => self.announced -= 1,
            Effect::Cancel(_) | Effect::Emit(_) => {}
        }
    }
}

proptest! {
    #![proptest_config(crate::base::testing::seeded(3000))]

    #[test]
    fn any_history_keeps_the_invariants_and_settles(
        on_event: bool,
        by_name: bool,
        history in prop::collection::vec(any_move(), 0..120),
    ) {
        let mut world = World {
            state: state(on_event, by_name),
            by_name,
            now: Instant::now(),
            sockets: BTreeMap::new(),
            running: Vec::new(),
            handler_holds: BTreeMap::new(),
            announced: 0,
        };
        for next in history {
            world.play(next);
        }

        // At worst a stale registration ends, is undone and is done again, with a pass for each.
        for _ in 0..3 {
            world.play(Move::Pass { seconds: 120 });
            while !world.running.is_empty() {
                world.play(Move::Finish { task: 0, fault: None });
            }
        }
        prop_assert_eq!(&world.handler_holds, &world.sockets);
        prop_assert!(world.state.step(Input::Pass, world.now).is_empty());
        prop_assert!(world.state.slots.keys().eq(world.sockets.keys()), "a slot leaked");
        let queue = &mut world.state.handler_tasks.queue;
        prop_assert!(["0", "1"].iter().all(|&name| !queue.is_busy(&("T".into(), name.into()))), "a name stayed busy");
        prop_assert!(queue.start_ready().is_empty(), "a task stayed in the queue");
    }
}
