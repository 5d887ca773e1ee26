//! `donjon run x.lua` beside `lua5.4 x.lua`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use donjon_tests::{Machine, Outcome};

use crate::{machine_with, stock};

#[track_caller]
fn alike(machine: &Machine, script: impl AsRef<[u8]>, arguments: &[&str], input: &[u8]) -> Outcome {
    machine.file("x.lua", script);
    let ours = Outcome::of(&mut machine.command(&[&["run", "x.lua"], arguments].concat()), input);
    let theirs = stock(machine, &[&["x.lua"], arguments].concat(), input);
    assert_eq!((ours.status, &ours.stdout), (theirs.status, &theirs.stdout), "{ours:#?}");
    // Notices of the command's own come first.
    assert!(
        ours.stderr.ends_with(&theirs.stderr.replace("lua5.4:", "lua:")),
        "{ours:#?}\n{theirs:#?}"
    );
    ours
}

#[test]
fn arguments_input_and_output_pass_through() {
    let script = r#"
        print(#arg, arg[0], ...)
        print(io.read("n", "n", "l", "L"))
        local rest = io.read("a")
        io.write(#rest, " ", rest:byte(-2), "\n")
        io.stderr:write("to errors\n")
        warn("@on") warn("care")
        print(_VERSION, math.maxinteger + 1, 7 // 2, 2^53, ("%5.2f"):format(math.pi), utf8.char(955))
    "#;
    let input = [b"12 0x1.8p1 tail\r\nsecond\n", &[0, 255].repeat(300_000)[..]].concat();
    let outcome = alike(&Machine::default(), script, &["one", "two words", "", "--memory"], &input);
    assert!(outcome.stdout.contains("600000 0\n"), "{outcome:#?}");
}

#[test]
fn errors_and_statuses_are_those_of_lua() {
    let machine = Machine::default();
    for (script, status) in [
        ("", 0),
        ("print 'first'\nlocal function f() error('boom') end\nf()", 1),
        ("x = = 1", 1),
        ("error({})", 1),
        ("error(setmetatable({}, {__tostring = function() return 'mine' end}))", 1),
        ("io.write('no newline') os.exit(7)", 7),
        ("local x <close> = setmetatable({}, {__close = print}) os.exit(false)", 1),
        ("kept = setmetatable({}, {__gc = function() print 'finalized' end}) os.exit(3, true)", 3),
        ("kept = setmetatable({}, {__gc = function() print 'finalized' end})", 0),
        ("print(pcall(string.rep, 'x', 1 << 60))", 0),
    ] {
        assert_eq!(alike(&machine, script, &[], b"").status, status, "{script}");
    }
}

#[test]
fn files_are_read_as_people_save_them() {
    let machine = Machine::default();
    for script in [
        &b"#!/usr/bin/env lua\nerror('second line')"[..],
        b"\xef\xbb\xbf#!/usr/bin/env lua\r\nerror('second line')\r\n",
        b"\xef\xbb\xbf-- caf\xe9\rerror('second line')",
    ] {
        alike(&machine, script, &[], b"").fails(1, "x.lua:2: second line");
    }
    for name in ["tool", "UPPER.LUA", "two words.lua"] {
        machine.file(name, "#!/usr/bin/lua5.4\nprint(arg[0])");
        assert_eq!(machine.donjon(&["run", name]).ok(), name);
    }
}

#[test]
fn much_output_arrives_whole() {
    let outcome = alike(&Machine::default(), "for i = 1, 300000 do print(i) end", &[], b"");
    assert_eq!(outcome.stdout.lines().count(), 300_000);
}

#[test]
fn output_is_not_held_back_and_keeps_its_order() {
    let script =
        "print 'a' io.stderr:write 'b\\n' io.write 'c\\n' print(io.read()) while true do end";
    let machine = machine_with(&[("x.lua", script)]);
    machine.whoami();
    let (reader, writer) = std::io::pipe().unwrap();
    let mut command = machine.command(&["run", "x.lua"]);
    command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
    let mut child = command.spawn().unwrap();
    drop(command);
    let mut lines =
        BufReader::new(reader.take(1 << 20)).lines().map(Result::unwrap).filter(|it| it.len() == 1);
    let before: String = lines.by_ref().take(3).collect();
    child.stdin.as_ref().unwrap().write_all(b"d\n").unwrap();
    let after = lines.next();
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!((&*before, after.as_deref()), ("abc", Some("d")));
}

#[test]
fn only_the_variables_that_were_given_are_there() {
    let machine = machine_with(&[(
        "x.lua",
        "print(os.getenv 'A', os.getenv 'PATH', os.getenv 'DONJON_IDENTITY')",
    )]);
    assert_eq!(machine.line("run --env A=b x.lua").ok(), "b\tnil\tnil");
}

/// Tries the allocator: blocks of every size are made, grown and freed in a seeded order.
#[test]
fn memory_holds_what_was_put_there() {
    let script = r#"
        math.randomseed(7)
        local slots, sum = {}, 0
        for round = 1, 200000 do
          local at, size = math.random(5000), math.random(0, 1200)
          local old = slots[at]
          if old then
            assert(old.text == string.char(old.byte):rep(#old.text))
            for i, item in ipairs(old) do assert(item == i + old.byte) end
            sum = sum + #old.text + #old
          end
          local new = { byte = round % 256, text = string.char(round % 256):rep(size) }
          for i = 1, size // 24 do new[i] = i + new.byte end
          slots[at] = new
          if round % 50000 == 0 then slots = {} collectgarbage() end
        end
        print(sum)
    "#;
    alike(&Machine::default(), script, &[], b"").ok();
}
