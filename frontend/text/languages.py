"""This module parses the labels of languages, and holds the words that spelling out needs in each."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import langcodes


def _table(entries: str) -> dict[str, str]:
    """Parse a table that is written as `key=value, key=value`."""
    return dict(entry.strip().split("=") for entry in entries.split(","))


def pairs(entries: str) -> dict[str, str]:
    """Parse a table that is written as `key:value key:value`."""
    return dict(entry.split(":") for entry in entries.split())


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _signs(words: str) -> dict[str, str]:
    return dict(zip("<>≤≥=≠≈×÷±²³^§~", words.split(", "), strict=True))


#: Labels that corpora use, and that the standard lacks or gives another meaning.
_ALIASES = {
    **dict.fromkeys(("cn", "chs", "汉语"), "zh"),
    **dict.fromkeys(("jp", "jap"), "ja"),
    **dict.fromkeys(("zh-hk", "zh-mo", "zh-yue"), "yue"),
    **dict.fromkeys(("zh-nan", "zh-min-nan"), "nan"),
    "zh-wuu": "wuu",
    "cht": "zh-hant",
}
_WITHOUT_A_SHORT_CODE = {"yue", "fil", "haw", "nan", "wuu"}


@functools.cache
def tag_of(language: str) -> str:
    """Return a label as a tag in lower case: `de` for `deu` or `German`, and `en-gb` for `en_GB`.

    A code of two letters stays as it is, and so does a label that names no language.
    """
    tag = language.strip().lower().replace("_", "-")
    code, dash, rest = tag.partition("-")
    if tag in _ALIASES or code in _ALIASES:
        return _ALIASES.get(tag) or _ALIASES[code] + dash + rest
    if len(code) <= 2 and code.isascii():
        return tag
    if len(code) == 3 and langcodes.tag_is_valid(code):
        return str(langcodes.Language.get(code).prefer_macrolanguage()).lower() + dash + rest
    try:
        return str(langcodes.find(language).prefer_macrolanguage()).lower()
    except LookupError:
        return tag


def base_of(language: str) -> str:
    """Return a label's language: `zh` for `zh_CN`, `cmn` or `Mandarin`, and `en` for `en-GB` or `eng`."""
    return tag_of(language).partition("-")[0]


def label_among(known: Collection[str], language: str) -> str:
    """Return a label in the spelling that it has among `known` ones, such as `en` for `English`."""
    same = [label for label in known if tag_of(label) == tag_of(language)]
    return same[0] if len(same) == 1 else language


def is_language(label: str) -> bool:
    """Return whether a label names one language. The standard also has codes for none and for several."""
    return langcodes.tag_is_valid(code := base_of(label)) and code not in ("und", "mul", "mis", "zxx")


def name_of(language: str) -> str:
    """Return a label's language in English words, such as Spanish."""
    return (
        langcodes.get(code).display_name() if langcodes.tag_is_valid(code := base_of(language)) else language
    )


def language_code(label: str) -> str:
    """Return `base_of(label)`, or nothing if the label is likelier another word, as in a file's name."""
    if label.lower() == "bak" or not langcodes.tag_is_valid(code := base_of(label)):
        return ""
    code = langcodes.Language.get(code).prefer_macrolanguage().language or ""
    # Nearly any three letters are the code of some language, "old" and "new" among them.
    return code if len(code) == 2 or code in _WITHOUT_A_SHORT_CODE else ""


@dataclass(frozen=True)
class Language:
    months: tuple[str, ...]
    #: Short names of months, which count as such only beside a number.
    short_months: Mapping[str, int]
    #: Abbreviations that lead into the next word, so that their full stop never ends a sentence.
    titles: Mapping[str, str]
    #: Abbreviations that may also end a sentence.
    abbreviations: Mapping[str, str]
    #: What follows a number, as `singular/plural`.
    units: Mapping[str, str]
    #: For each sign: the main unit and its hundredth, each as `singular/plural`.
    currencies: Mapping[str, str]
    #: `point`, `minus`, `of` (between millions and their unit), and signs that always stand for a word.
    words: Mapping[str, str]
    #: Signs that stand for a word in some places only.
    signs: Mapping[str, str]
    #: What multiplies a sum of money, as `singular/plural`.
    scales: Mapping[str, str]
    #: The whole of one o'clock, and what follows any other hour, as `one/other`.
    hour_unit: str = ""
    #: With `day` and `month`, and the word that leads to the year.
    date: str = "{day} {month}"
    before_year: str = ""
    #: What follows the digits of an ordinal, and the ending that num2words' masculine form takes for it.
    ordinals: Mapping[str, str] = field(default_factory=dict)


def _months(names: str, short: str) -> tuple[tuple[str, ...], dict[str, int]]:
    months = tuple(names.split())
    return months, {
        start: next(n for n, month in enumerate(months, 1) if month.startswith(start))
        for start in short.split()
    }


def _scales(entries: str) -> dict[str, str]:
    """Parse a table whose entries are `singular/plural=each way to write it`."""
    return {f" {key}": forms for forms, keys in _table(entries).items() for key in keys.split()}


ENGLISH = Language(
    *_months(
        "January February March April May June July August September October November December",
        "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec",
    ),
    titles=_table(
        "Mr=Mister, Mrs=Missus, Ms=Miz, Dr=Doctor, Prof=Professor, St=Saint, Mt=Mount, Ft=Fort, Gen=General,"
        "Col=Colonel, Capt=Captain, Lt=Lieutenant, Sgt=Sergeant, Maj=Major, Gov=Governor, Sen=Senator,"
        "Rep=Representative, Rev=Reverend, Hon=Honorable, Messrs=Messers, Mme=Madame, Mlle=Mademoiselle,"
        "vs=versus, e.g=for example, i.e=that is, cf=compare, approx=approximately"
    ),
    abbreviations=_table(
        "etc=et cetera, Jr=Junior, Sr=Senior, Inc=Incorporated, Ltd=Limited, Co=Company, Corp=Corporation,"
        "Dept=Department, Ave=Avenue, Blvd=Boulevard, Rd=Road, Esq=Esquire, Bros=Brothers, Tue=Tuesday,"
        "Tues=Tuesday, Thu=Thursday, Thurs=Thursday, Fri=Friday, Mon=Monday, Wed=Wednesday"
    ),
    units=_table(
        "%=percent, °C=degree Celsius/degrees Celsius, °F=degree Fahrenheit/degrees Fahrenheit,"
        "°=degree/degrees, km/h=kilometer per hour/kilometers per hour, mph=mile per hour/miles per hour,"
        "km=kilometer/kilometers, cm=centimeter/centimeters, mm=millimeter/millimeters, ft=foot/feet,"
        "kg=kilogram/kilograms, mg=milligram/milligrams, ml=milliliter/milliliters, lb=pound/pounds,"
        "lbs=pound/pounds, oz=ounce/ounces, min=minute/minutes, sec=second/seconds, hr=hour/hours,"
        "hrs=hour/hours, Hz=hertz, kHz=kilohertz, MB=megabyte/megabytes, GB=gigabyte/gigabytes, ¢=cent/cents,"
        "m²=square meter/square meters, km²=square kilometer/square kilometers, ft²=square foot/square feet,"
        "cm²=square centimeter/square centimeters, mm²=square millimeter/square millimeters, ‰=per mille,"
        "m³=cubic meter/cubic meters, cm³=cubic centimeter/cubic centimeters"
    ),
    currencies=_table(
        "$=dollar/dollars cent/cents, €=euro/euros cent/cents, £=pound/pounds penny/pence,"
        "₹=rupee/rupees paisa/paise, ¥=yen sen"
    ),
    words=_table("point=point, minus=minus, and=and, &=and, +=plus, @=at"),
    signs=_signs(
        "less than, greater than, less than or equal to, greater than or equal to, equals, is not equal to, "
        "approximately, times, divided by, plus or minus, squared, cubed, to the power of, section, about"
    ),
    scales=_table("k=thousand, K=thousand, m=million, M=million, bn=billion, B=billion")
    | {f" {word}": word for word in ("thousand", "million", "billion", "trillion")},
)
FRENCH = Language(
    *_months(
        "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
        "janv févr avr juil sept oct nov déc",
    ),
    titles=_table(
        "M=monsieur, MM=messieurs, Mme=madame, Mmes=mesdames, Mlle=mademoiselle, Dr=docteur, Pr=professeur,"
        "St=saint, Ste=sainte, av=avenue, bd=boulevard, env=environ, p. ex=par exemple, c.-à-d=c'est-à-dire"
    ),
    abbreviations=_table("etc=et cetera"),
    units=_table(
        "%=pour cent, °C=degré/degrés, km=kilomètre/kilomètres, cm=centimètre/centimètres,"
        "kg=kilogramme/kilogrammes, min=minute/minutes, m²=mètre carré/mètres carrés,"
        "m³=mètre cube/mètres cubes,"
        "km²=kilomètre carré/kilomètres carrés, cm²=centimètre carré/centimètres carrés"
    ),
    currencies=_table(
        "€=euro/euros centime/centimes, $=dollar/dollars cent/cents, £=livre/livres penny/pence"
    ),
    words=_table("point=virgule, minus=moins, of=de, and=et, &=et, +=plus"),
    signs=_signs(
        "inférieur à, supérieur à, inférieur ou égal à, supérieur ou égal à, égale, différent de, environ, "
        "fois, divisé par, plus ou moins, au carré, au cube, puissance, paragraphe, environ"
    ),
    scales=_scales("million/millions=M million millions, milliard/milliards=Md Mds milliard milliards"),
    hour_unit="une heure/heures",
    ordinals={"er": "", "e": "", "ème": "", "re": "ère", "ère": "ère"},
)
GERMAN = Language(
    *_months(
        "Januar Februar März April Mai Juni Juli August September Oktober November Dezember",
        "Jan Feb Apr Aug Sep Sept Okt Nov Dez",
    ),
    titles=_table(
        "Dr=Doktor, Prof=Professor, Hr=Herr, Fr=Frau, St=Sankt, Nr=Nummer, ca=circa, bzw=beziehungsweise,"
        "z. B=zum Beispiel, d. h=das heißt, u. a=unter anderem, ggf=gegebenenfalls, inkl=inklusive"
    ),
    abbreviations=_table("usw=und so weiter, etc=et cetera, Str=Straße, Mio=Millionen, Mrd=Milliarden"),
    units=_table(
        "%=Prozent, °C=Grad, km=Kilometer, cm=Zentimeter, kg=Kilogramm, m²=Quadratmeter, m³=Kubikmeter,"
        "km²=Quadratkilometer, cm²=Quadratzentimeter"
    ),
    currencies=_table("€=Euro Cent, $=Dollar Cent, £=Pfund Penny/Pence"),
    words=_table("point=Komma, minus=minus, and=und, &=und, +=plus"),
    signs=_signs(
        "kleiner als, größer als, kleiner oder gleich, größer oder gleich, gleich, ungleich, ungefähr, mal, "
        "geteilt durch, plus minus, hoch zwei, hoch drei, hoch, Paragraf, ungefähr"
    ),
    scales=_scales(
        "Million/Millionen=Mio Mio. Mill. Million Millionen, Tausend=Tsd Tsd.,"
        "Milliarde/Milliarden=Mrd Mrd. Milliarde Milliarden"
    ),
    hour_unit="ein Uhr/Uhr",
)
SPANISH = Language(
    *_months(
        "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
        "ene feb abr ago sept oct nov dic",
    ),
    titles=_table(
        "Sr=señor, Sra=señora, Srta=señorita, Dr=doctor, Dra=doctora, Prof=profesor, Avda=avenida,"
        "núm=número, p. ej=por ejemplo, aprox=aproximadamente"
    ),
    abbreviations=_table("etc=etcétera, Ud=usted, Uds=ustedes"),
    units=_table(
        "%=por ciento, °C=grado/grados, km=kilómetro/kilómetros, cm=centímetro/centímetros,"
        "kg=kilogramo/kilogramos, m²=metro cuadrado/metros cuadrados, m³=metro cúbico/metros cúbicos,"
        "km²=kilómetro cuadrado/kilómetros cuadrados, cm²=centímetro cuadrado/centímetros cuadrados"
    ),
    currencies=_table(
        "€=euro/euros céntimo/céntimos, $=dólar/dólares centavo/centavos, £=libra/libras penique/peniques"
    ),
    words=_table("point=coma, minus=menos, of=de, and=con, &=y, +=más"),
    signs=_signs(
        "menor que, mayor que, menor o igual que, mayor o igual que, igual a, distinto de, aproximadamente, "
        "por, entre, más menos, al cuadrado, al cubo, elevado a, párrafo, aproximadamente"
    ),
    scales=_scales("millón/millones=M mill. millón millones"),
    hour_unit="una y/y",
    date="{day} de {month}",
    before_year="de",
    ordinals={"º": "", "ª": "a"},
)
ITALIAN = Language(
    *_months(
        "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre dicembre",
        "genn febbr apr sett ott nov dic",
    ),
    titles=_table(
        "Sig=signor, Sigg=signori, Dott=dottor, Prof=professor, Avv=avvocato, Ing=ingegner, pag=pagina,"
        "p. es=per esempio"
    ),
    abbreviations=_table("ecc=eccetera"),
    units=_table(
        "%=per cento, °C=grado/gradi, km=chilometro/chilometri, cm=centimetro/centimetri,"
        "kg=chilogrammo/chilogrammi, m²=metro quadrato/metri quadrati, m³=metro cubo/metri cubi,"
        "km²=chilometro quadrato/chilometri quadrati, cm²=centimetro quadrato/centimetri quadrati"
    ),
    currencies=_table(
        "€=euro centesimo/centesimi, $=dollaro/dollari centesimo/centesimi, £=sterlina/sterline penny/pence"
    ),
    words=_table("point=virgola, minus=meno, of=di, and=e, &=e, +=più"),
    signs=_signs(
        "minore di, maggiore di, minore o uguale a, maggiore o uguale a, uguale a, diverso da, circa, per, "
        "diviso, più o meno, al quadrato, al cubo, elevato a, paragrafo, circa"
    ),
    scales=_scales("milione/milioni=mln milione milioni, miliardo/miliardi=mld miliardo miliardi"),
    hour_unit="una e/e",
    ordinals={"º": "", "ª": "a"},
)
LANGUAGES = {"en": ENGLISH, "fr": FRENCH, "de": GERMAN, "es": SPANISH, "it": ITALIAN}
