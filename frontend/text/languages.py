"""The words that spelling out needs in each language, besides the numbers themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field


def _table(entries: str) -> dict[str, str]:
    """From `key=value, key=value`."""
    return dict(entry.strip().split("=") for entry in entries.split(","))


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
    #: `point`, `minus`, `one` (before a noun), and signs that stand for a word.
    words: Mapping[str, str]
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
        "hrs=hour/hours, Hz=hertz, kHz=kilohertz, MB=megabyte/megabytes, GB=gigabyte/gigabytes, ¢=cent/cents"
    ),
    currencies=_table(
        "$=dollar/dollars cent/cents, €=euro/euros cent/cents, £=pound/pounds penny/pence,"
        "₹=rupee/rupees paisa/paise, ¥=yen sen"
    ),
    words=_table("point=point, minus=minus, one=one, and=and, &=and, +=plus, @=at"),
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
        "kg=kilogramme/kilogrammes, min=minute/minutes"
    ),
    currencies=_table(
        "€=euro/euros centime/centimes, $=dollar/dollars cent/cents, £=livre/livres penny/pence"
    ),
    words=_table("point=virgule, minus=moins, one=un, and=et, &=et, +=plus"),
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
    units=_table("%=Prozent, °C=Grad, km=Kilometer, cm=Zentimeter, kg=Kilogramm"),
    currencies=_table("€=Euro Cent, $=Dollar Cent, £=Pfund Penny/Pence"),
    words=_table("point=Komma, minus=minus, one=ein, and=und, &=und, +=plus"),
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
        "kg=kilogramo/kilogramos"
    ),
    currencies=_table(
        "€=euro/euros céntimo/céntimos, $=dólar/dólares centavo/centavos, £=libra/libras penique/peniques"
    ),
    words=_table("point=coma, minus=menos, one=un, and=con, &=y, +=más"),
    hour_unit="una y/y",
    date="{day} de {month}",
    before_year="de",
    ordinals={"º": "", "ª": "a"},
)
LANGUAGES = {"en": ENGLISH, "fr": FRENCH, "de": GERMAN, "es": SPANISH}
