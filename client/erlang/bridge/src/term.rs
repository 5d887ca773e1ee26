//! Reads Erlang's external term format in place. Nothing here recurses or allocates by a length
//! that the input claims.

use std::borrow::Cow;

pub const VERSION: u8 = 131;

/// The start of a term. The terms inside a container follow it.
pub(crate) enum TermToken<'a> {
    Integer(i32),
    Big {
        negative: bool,
        /// Least significant first.
        digits: &'a [u8],
    },
    Float(f64),
    Atom(Cow<'a, str>),
    Binary(&'a [u8]),
    /// A list of bytes.
    String(&'a [u8]),
    Nil,
    /// The number of items. The tail follows them.
    List(usize),
    Tuple(usize),
    Map(usize),
    /// A pid, port or reference, with the name of its node.
    Handle(Cow<'a, str>),
    Bits,
    Fun,
}

pub(crate) struct TermReader<'a>(pub &'a [u8]);

impl<'a> TermReader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.0.split_off(..length)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length)
    }

    fn atom(&mut self, tag: u8) -> Option<Cow<'a, str>> {
        let name = match tag {
            b'd' | b'v' => self.counted(2)?,
            b's' | b'w' => self.counted(1)?,
            _ => return None,
        };
        let name = match tag {
            b'd' | b's' if !name.is_ascii() => name.iter().copied().map(char::from).collect(),
            _ => Cow::Borrowed(str::from_utf8(name).ok()?),
        };
        (name.len() < 256 || name.chars().count() < 256).then_some(name)
    }

    fn handle(&mut self, length: usize) -> Option<TermToken<'a>> {
        let tag = self.take(1)?[0];
        let node = self.atom(tag)?;
        self.take(length).map(|_| TermToken::Handle(node))
    }

    /// Knows the forms that OTP 25 and later write.
    pub fn token(&mut self) -> Option<TermToken<'a>> {
        Some(match self.take(1)?[0] {
            b'a' => TermToken::Integer(self.number(1)? as i32),
            b'b' => TermToken::Integer(self.number(4)? as i32),
            tag @ (b'n' | b'o') => {
                let length = self.number(if tag == b'n' { 1 } else { 4 })?;
                TermToken::Big { negative: self.number(1)? != 0, digits: self.take(length)? }
            }
            b'F' => Some(f64::from_be_bytes(self.take(8)?.try_into().ok()?))
                .filter(|number| number.is_finite())
                .map(TermToken::Float)?,
            b'm' => TermToken::Binary(self.counted(4)?),
            b'k' => TermToken::String(self.counted(2)?),
            b'j' => TermToken::Nil,
            b'l' => TermToken::List(self.number(4)?),
            b'h' => TermToken::Tuple(self.number(1)?),
            b'i' => TermToken::Tuple(self.number(4)?),
            b't' => TermToken::Map(self.number(4)?),
            b'M' => {
                self.number(4).and_then(|length| self.take(length + 1)).map(|_| TermToken::Bits)?
            }
            b'X' | b'x' => self.handle(12)?,
            b'Y' => self.handle(8)?,
            b'Z' => self.number(2).and_then(|words| self.handle(4 + 4 * words))?,
            b'p' => self
                .number(4)
                .and_then(|it| self.take(it.checked_sub(4)?))
                .map(|_| TermToken::Fun)?,
            b'q' => {
                for _module_then_function in 0..2 {
                    self.take(1).and_then(|tag| self.atom(tag[0]))?;
                }
                self.take(2).map(|_| TermToken::Fun)?
            }
            tag => TermToken::Atom(self.atom(tag)?),
        })
    }

    /// Passes over one term, showing `visit` each of its tokens.
    pub fn term(&mut self, mut visit: impl FnMut(TermToken<'a>)) -> Option<EncodedTerm<'a>> {
        let (start, mut left) = (self.0, 1_usize);
        while left > 0 {
            let token = self.token()?;
            left = (left - 1).checked_add(match token {
                TermToken::List(items) => items + 1,
                TermToken::Tuple(items) => items,
                TermToken::Map(pairs) => 2 * pairs,
                _ => 0,
            })?;
            visit(token);
        }
        Some(EncodedTerm(&start[..start.len() - self.0.len()]))
    }
}

/// The bytes of one well-formed term, without the version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EncodedTerm<'a>(&'a [u8]);

impl<'a> EncodedTerm<'a> {
    /// Takes a version and a term off the front of `bytes`.
    pub fn split_off(bytes: &mut &'a [u8]) -> Option<Self> {
        let mut reader = TermReader(bytes.strip_prefix(&[VERSION])?);
        let term = reader.term(drop)?;
        *bytes = reader.0;
        Some(term)
    }

    /// What `term_to_binary/1` gives.
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        Self::split_off(&mut bytes).filter(|_| bytes.is_empty())
    }

    /// Completes a tuple or a list that was cut short, by giving it `[]` as its last element.
    pub fn without_last(start: &[u8]) -> Option<Vec<u8>> {
        let mut reader = TermReader(start.strip_prefix(&[VERSION])?);
        let (size, end): (_, &[u8]) = match reader.token()? {
            TermToken::Tuple(size) => (size, b"j"),
            TermToken::List(size) => (size, b"jj"),
            _ => return None,
        };
        (1..size).try_for_each(|_| reader.term(drop).map(drop))?;
        Some([&start[..start.len() - reader.0.len()], end].concat())
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn integer(self) -> Option<i32> {
        if let TermToken::Integer(number) = TermReader(self.0).token()? {
            Some(number)
        } else {
            None
        }
    }

    pub fn atom(self) -> Option<Cow<'a, str>> {
        if let TermToken::Atom(name) = TermReader(self.0).token()? { Some(name) } else { None }
    }

    pub fn is_atom(self, name: &str) -> bool {
        self.atom().is_some_and(|found| found == name)
    }

    pub fn is_pid(self) -> bool {
        self.0[0] == b'X'
    }

    pub fn is_reference(self) -> bool {
        self.0[0] == b'Z'
    }

    /// The first `N` elements of a tuple, and how many it has.
    pub fn leading<const N: usize>(self) -> Option<([Self; N], usize)> {
        let mut reader = TermReader(self.0);
        let TermToken::Tuple(size) = reader.token()? else { return None };
        Self::several(&mut reader).map(|elements| (elements, size))
    }

    /// The elements of a tuple of `N`.
    pub fn tuple<const N: usize>(self) -> Option<[Self; N]> {
        self.leading().filter(|(_, size)| *size == N).map(|(elements, _)| elements)
    }

    /// The items of a list of `N`, and its tail.
    pub fn list<const N: usize>(self) -> Option<([Self; N], Self)> {
        let mut reader = TermReader(self.0);
        matches!(reader.token()?, TermToken::List(length) if length == N).then_some(())?;
        Some((Self::several(&mut reader)?, Self(reader.0)))
    }

    fn several<const N: usize>(reader: &mut TermReader<'a>) -> Option<[Self; N]> {
        let mut terms = [Self(&[]); N];
        for term in &mut terms {
            *term = reader.term(drop)?;
        }
        Some(terms)
    }
}
