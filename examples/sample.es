Señora Presidenta, quisiera dar las gracias al ponente por su excelente informe.
El siguiente punto es el debate sobre la política pesquera común.
La votación tendrá lugar mañana a las 12 del mediodía.
Mi grupo no puede apoyar esta enmienda.
¿Qué piensa hacer la Comisión para proteger a los consumidores?
Necesitamos una política energética común, y la necesitamos ahora.
He votado a favor de este informe porque protege los derechos de los trabajadores.
El Consejo todavía no ha respondido a nuestras preguntas.
Los derechos humanos deben estar en el centro de nuestra política exterior.
Los pequeños agricultores están en una situación muy difícil.
Señor Presidente, Señorías, este es un debate muy importante.
El presupuesto para el próximo año no es suficiente.
Creo que la propuesta de la Comisión es un paso en la dirección correcta.
La seguridad vial es una prioridad para este Parlamento.
¿Hay alguna observación sobre el Acta?
Los Estados miembros deben aplicar las normas que han aprobado.
Hemos presentado tres enmiendas a este informe.
Lamentablemente, la situación no ha mejorado desde el año pasado.
Los consumidores tienen derecho a saber lo que compran.
Espero que el Consejo acepte la posición del Parlamento.
El sector pesquero es muy importante para mi región.
Por último, quisiera decir unas palabras sobre el presupuesto.
Debemos invertir más en energías renovables.
Esta directiva mejorará las condiciones de trabajo de millones de trabajadores.
La Comisión puede aceptar las enmiendas 4, 7 y 12.
¿Por qué no está hoy aquí el Consejo?
La Unión Europea debe hablar con una sola voz.
Estoy de acuerdo con el ponente en este punto.
La reforma de la política agrícola común es necesaria y urgente.
Nuestros ciudadanos esperan resultados, no palabras.
Señora Presidenta, quisiera plantear una cuestión de orden.
La Comisión de Presupuestos aprobó el informe por amplia mayoría.
No podemos aceptar una reducción de la ayuda a los agricultores.
La libertad de expresión es un derecho fundamental.
En mi opinión, el texto no va lo bastante lejos.
El transporte ferroviario es más seguro que el transporte por carretera.
Pedimos a la Comisión que presente una nueva propuesta.
Los precios de la energía han subido un 20 % en dos años.
Por eso he votado en contra de la resolución.
Es importante que las normas sean claras y sencillas.
Señor Comisario, muchas gracias por su respuesta.
El mercado interior no puede funcionar sin normas comunes.
Muchos pescadores han perdido sus empleos en los últimos años.
¿Quién va a pagar esta reforma?
En primer lugar, quisiera felicitar a la ponente por su trabajo.
La protección del medio ambiente es responsabilidad de todos nosotros.
Hemos alcanzado un acuerdo con el Consejo.
Sin embargo, todavía queda mucho por hacer.
Las pequeñas y medianas empresas necesitan menos burocracia.
El debate queda cerrado y procedemos ahora a la votación.
Hablo en nombre de la Comisión de Pesca.
El Gobierno debe liberar inmediatamente a todos los presos políticos.
Esta no es solo una cuestión de dinero.
El nuevo reglamento entrará en vigor en enero.
¿Puede la Comisión decirnos cuándo presentará su propuesta?
Las mujeres todavía ganan menos que los hombres por el mismo trabajo.
Estamos muy preocupados por la situación de los derechos humanos en ese país.
Las zonas rurales necesitan mejores servicios públicos.
No creo que esta sea la mejor solución.
La lucha contra el cambio climático debe ser nuestra primera prioridad.
Mi grupo votará a favor del informe.
Los pasajeros tienen derecho a una información clara sobre los precios.
El programa tiene un presupuesto de 300 millones de euros.
Todos sabemos que las poblaciones de peces están en peligro.
Es hora de tomar una decisión.
En segundo lugar, debemos reducir nuestra dependencia del petróleo y del gas.
El ponente tiene la palabra durante cinco minutos.
La seguridad alimentaria es esencial para la confianza de los consumidores.
Lamento que el Consejo haya rechazado nuestras enmiendas.
¿Cómo podemos explicar esta decisión a nuestros ciudadanos?
El desempleo juvenil es un problema grave en muchos Estados miembros.
Acogemos con satisfacción la propuesta de la Comisión sobre la seguridad vial.
El compromiso no es perfecto, pero es aceptable.
Los agricultores necesitan precios justos para sus productos.
El Parlamento siempre ha defendido los derechos de las minorías.
Por estas razones, les pido que apoyen la enmienda 15.
No hay base jurídica para esta medida.
Las negociaciones con el Consejo han sido largas y difíciles.
No debemos olvidar a los trabajadores que han perdido sus empleos.
El siguiente punto es el informe sobre la eficiencia energética.
Señor Presidente, mi grupo apoya la posición del ponente.
La pesca ilegal es una amenaza para el futuro del sector.
Los contribuyentes tienen derecho a saber cómo se gasta su dinero.
¿Está el Consejo de acuerdo con la Comisión en esta cuestión?
Necesitamos más transparencia y más control democrático.
La pena de muerte es inaceptable en cualquier país.
Quisiera llamar su atención sobre dos problemas.
Al mismo tiempo, debemos proteger las regiones más pobres.
El informe contiene muchas buenas ideas, pero pocas medidas concretas.
El transporte público debe ser accesible para todos los ciudadanos.
La Comisión presentará un informe antes de finales de año.
Me he abstenido en la votación final.
La energía nuclear no es la solución a nuestros problemas.
Como saben, esta cuestión es muy importante para mi país.
La salud y la seguridad de los trabajadores deben ser una prioridad.
No podemos esperar otros cinco años.
Se suspende la sesión hasta las 15.00 horas.
Este acuerdo es bueno para Europa y bueno para los países en desarrollo.
Seamos claros: sin recursos no habrá resultados.
Muchas gracias por su atención, Señorías.
Señora Presidenta, la respuesta de la Comisión no es suficiente.
La política pesquera común no ha alcanzado sus objetivos.
Quisiera dar las gracias a la Comisión por su cooperación.
¿Cuándo tomará el Consejo una decisión sobre el presupuesto?
Los jóvenes agricultores necesitan acceso a la tierra y al crédito.
Debemos garantizar la seguridad del suministro energético.
El objetivo de esta enmienda es proteger a las pequeñas empresas.
Varios periodistas llevan más de dos años en prisión.
He votado en contra de este informe porque crea más burocracia.
El sector del transporte también debe reducir sus emisiones.
Todos los trabajadores tienen derecho a un salario justo.
Por supuesto, la decisión final corresponde a los Estados miembros.
La etiqueta debe indicar el origen del producto.
Pedimos al Consejo que respete el acuerdo.
Este punto no está en el orden del día de hoy.
Me alegro de que hayamos alcanzado un compromiso.
¿Es esta realmente la Europa que quieren nuestros ciudadanos?
La crisis económica ha tenido graves consecuencias para las familias.
La Comisión no puede aceptar la enmienda 9.
Las regiones costeras dependen de la pesca y del turismo.
En nombre de mi grupo, quisiera felicitar al ponente.
Necesitamos un presupuesto que cree empleo y crecimiento.
El respeto de los derechos humanos es una condición del acuerdo.
El precio de la leche ha bajado un 15 % este año.
Algunos Estados miembros todavía no han aplicado la directiva.
Espero que el informe reciba mañana un amplio apoyo.
La eficiencia energética es la mejor manera de reducir las emisiones.
Señor Presidente, solo tengo un minuto.
Las normas deben ser las mismas para todas las empresas.
¿Qué medidas ha tomado la Comisión desde nuestro último debate?
Creemos que esta propuesta es equilibrada y realista.
Miles de personas mueren cada año en nuestras carreteras.
La votación tendrá lugar el jueves después del debate.
La protección de los consumidores es una parte esencial del mercado interior.
No estoy de acuerdo con la posición del Consejo.
Los sindicatos deben participar en las negociaciones.
Tenemos una responsabilidad con las generaciones futuras.
El Consejo quiere reducir el presupuesto para la investigación.
Por lo tanto, votaremos en contra de la propuesta.
No puede haber democracia sin libertad de prensa.
Las cuotas deben basarse en datos científicos.
Señor Comisario, quisiera hacerle dos preguntas.
La agricultura europea produce alimentos de alta calidad.
Está claro que el sistema actual no funciona.
La Comisión de Transportes ha presentado seis enmiendas.
Muchas familias no pueden pagar sus facturas de electricidad.
Debemos trabajar juntos para encontrar una solución.
¿Por qué ha esperado tanto la Comisión?
La resolución envía un mensaje claro a las autoridades de ese país.
Para concluir, quisiera dar las gracias a todos mis colegas por su apoyo.
La libre circulación de los trabajadores es un principio fundamental de la Unión.
Comparto la preocupación del ponente por el futuro de las zonas rurales.
Nuestros puertos necesitan más inversiones y mejores conexiones ferroviarias.
El Acta de la sesión de ayer ha sido aprobada.
Los productos peligrosos deben retirarse del mercado.
No necesitamos más normas; necesitamos mejores normas.
La lucha contra el fraude requiere la cooperación de los Estados miembros.
Creo que podemos alcanzar un acuerdo en primera lectura.
La flota pesquera es demasiado grande para los recursos disponibles.
¿Cuánto dinero ha gastado la Unión en este programa?
Señora Presidenta, he votado a favor de la resolución sobre los derechos humanos.
Las energías renovables pueden crear miles de empleos en Europa.
Este es un problema que afecta a todos los Estados miembros.
La Comisión debe simplificar las normas para los pequeños agricultores.
Condenamos el uso de la violencia contra la población civil.
El informe fue aprobado por unanimidad en comisión.
Por ejemplo, en mi país muchos conductores trabajan 60 horas a la semana.
Debemos tener en cuenta la situación de las islas.
Mi segundo punto se refiere a la financiación del programa.
La competencia es buena para los consumidores y para la economía.
El siguiente punto es la declaración del Consejo sobre la crisis económica.
No puedo apoyar un texto que reduce los derechos de los trabajadores.
¿Está la Comisión dispuesta a revisar el reglamento?
Europa importa más de la mitad de la energía que consume.
Queremos una política agrícola justa y sostenible.
Lamentablemente, el Consejo no ha escuchado al Parlamento.
Los derechos de los pasajeros deben respetarse en todos los Estados miembros.
Hay un error en la versión española de la enmienda 3.
Los fondos estructurales son esenciales para el desarrollo de las regiones más pobres.
Quisiera subrayar la importancia de la educación y la formación.
Si no actuamos ahora, será demasiado tarde.
El acuerdo de pesca también debe beneficiar a la población local.
Señor Presidente, quisiera retirar mi enmienda.
La sociedad civil desempeña un papel muy importante en este proceso.
Hemos hecho progresos, pero no es suficiente.
¿Cuál es la posición del Consejo sobre la directiva del tiempo de trabajo?
La salud pública es más importante que los intereses de la industria.
La ponente ha hecho un excelente trabajo sobre una cuestión difícil.
Nuestro objetivo es reducir las emisiones un 30 % en diez años.
Pedimos a los Estados miembros que aumenten su ayuda humanitaria.
La sequía ha causado graves daños en el sur de Europa.
Además, la propuesta no respeta el principio de subsidiariedad.
El Parlamento votará el presupuesto en diciembre.
Estoy seguro de que la Comisión tendrá en cuenta nuestras propuestas.
El transporte aéreo ha crecido muy rápidamente en los últimos años.
Nadie en esta Cámara quiere cerrar nuestras fábricas.
¿Podemos realmente confiar en estas cifras?
La protección de los datos personales es un derecho fundamental de todos los ciudadanos.
Apoyo el informe, aunque tengo algunas dudas sobre el apartado 8.
Seguiremos trabajando con el Consejo y la Comisión.
Señor Presidente, la situación en el sector pesquero es muy grave.
Quisiera felicitar al Consejo por este acuerdo.
El presupuesto debe reflejar nuestras prioridades políticas.
¿Qué piensa hacer el Consejo para ayudar a los agricultores?
Necesitamos una estrategia europea para el transporte ferroviario.
Mi grupo ha presentado una enmienda sobre este punto.
Las elecciones no fueron ni libres ni justas.
Los consumidores pagan demasiado por el gas y la electricidad.
Creo que el ponente ha encontrado un buen equilibrio.
Los trabajadores temporales deben tener los mismos derechos que los demás trabajadores.
El siguiente punto es la votación de la propuesta de resolución.
Sin embargo, no podemos aceptar las cifras del Consejo.
El cambio climático es una amenaza para la agricultura europea.
Es importante que el Parlamento hable con una sola voz.
La Comisión todavía no ha presentado su informe sobre el mercado interior.
¿Cómo podemos garantizar la seguridad de los pasajeros?
Debemos proteger las poblaciones de peces y los empleos de los pescadores.
Este reglamento mejorará la calidad de nuestros alimentos.
Señorías, es hora de actuar juntos.
Lamento que el informe no mencione los derechos humanos.
El fondo ha ayudado a más de 2000 trabajadores en mi región.
Apoyamos la propuesta de la Comisión, pero con algunas condiciones.
El mercado de la energía todavía no está abierto a la competencia.
Señora Presidenta, solicito que se aplace la votación hasta mañana.
El desarrollo rural es una parte esencial de la política agrícola común.
¿Quién controlará la aplicación de estas normas?
La Unión Europea no puede guardar silencio ante esta violencia.
En primer lugar, debemos reducir la burocracia para las pequeñas empresas.
Estoy de acuerdo con el Comisario en que necesitamos más investigación.
El coste de esta medida es demasiado alto para el sector del transporte.
Esperamos que las negociaciones terminen antes del verano.
Los niños son las primeras víctimas de la pobreza.
Por eso mi grupo votará a favor del compromiso.
La información de la etiqueta debe ser clara y fácil de leer.
El Consejo y el Parlamento deben trabajar juntos en el presupuesto.
¿Tiene la Comisión datos sobre la pesca ilegal?
He votado a favor de esta resolución porque defiende la libertad de expresión.
Nuestra dependencia del gas es un problema político y económico.
Los agricultores no pueden esperar hasta el próximo año.
Acogemos con satisfacción el acuerdo entre el Parlamento y el Consejo.
El Comisario tiene la palabra para responder a las preguntas.
La igualdad entre hombres y mujeres es un principio del Tratado.
En mi opinión, estas medidas son necesarias pero no suficientes.
La seguridad marítima es una prioridad para las regiones costeras.
No podemos hacer más con menos dinero.
La directiva entrará en vigor el próximo año.
Quisiera decir unas palabras sobre las condiciones de trabajo.
¿Por qué deberían pagar los consumidores por los errores de los bancos?
La Comisión de Agricultura apoya los objetivos de la reforma.
Pedimos a las autoridades que liberen a los periodistas.
Este informe es un primer paso, pero todavía queda mucho por hacer.
La inversión en investigación es esencial para el futuro de Europa.
Señor Presidente, mi nombre no aparece en el Acta.
La reducción de las cuotas tendrá graves consecuencias para los pescadores.
Todos sabemos que el presupuesto es limitado.
Cada Estado miembro debe presentar un plan nacional.
Estoy muy preocupado por el aumento del desempleo.
La energía solar es más barata hoy que hace diez años.
¿Puede el Consejo explicar por qué ha rechazado esta enmienda?
Por último, quisiera dar las gracias a la Presidencia por su trabajo.
Los productos importados deben cumplir las mismas normas que los productos europeos.
Llevamos tres años debatiendo esta cuestión.
El Estado de Derecho es la base de nuestra Unión.
La enmienda 21 ha sido rechazada por amplia mayoría.
Debemos mejorar las condiciones de trabajo de los conductores.
No entiendo la posición de la Comisión sobre esta cuestión.
El objetivo de la directiva es garantizar un alto nivel de protección.
Los jóvenes abandonan las zonas rurales porque no hay trabajo.
El debate continuará esta tarde después de las votaciones.
¿Dónde está el dinero que el Consejo prometió el año pasado?
Creemos que el diálogo es la única solución a este conflicto.
Señor Comisario, los pescadores de mi región esperan una respuesta clara.
Las nuevas normas reducirán los costes para las empresas y los consumidores.
Quisiera subrayar que esta no es una cuestión técnica.
La Unión debe invertir en sus redes energéticas.
Por estas razones, me he abstenido en la votación del presupuesto.
Los interlocutores sociales han alcanzado un acuerdo sobre el tiempo de trabajo.
Es inaceptable que los pasajeros no reciban ninguna información.
Necesitamos medidas concretas y un calendario claro.
El bienestar animal es muy importante para los consumidores europeos.
Señora Presidenta, hablo en nombre de la Comisión de Presupuestos.
¿Está el Consejo dispuesto a negociar con el Parlamento?
La tortura es una grave violación de los derechos humanos.
La Comisión comparte la preocupación del Parlamento.
No debemos olvidar que la pesca es también un modo de vida.
Esta propuesta no tiene en cuenta las diferencias entre los Estados miembros.
El precio del petróleo afecta a toda la economía.
Espero que la Comisión presente una propuesta lo antes posible.
La empresa ha cerrado dos fábricas y despedido a 800 trabajadores.
Nuestras enmiendas mejoran el texto de la Comisión.
En segundo lugar, la ayuda debe llegar a las personas que la necesitan.
¿Queremos más camiones en nuestras carreteras?
El Tribunal de Cuentas ha encontrado muchos errores en este programa.
Me alegro de que el informe defienda los intereses de los consumidores.
Sin agricultores no habrá vida en las zonas rurales.
Votaremos a favor de las enmiendas 2 y 5.
La comunidad internacional debe actuar inmediatamente.
Como ha dicho el ponente, las normas actuales son demasiado complicadas.
La seguridad nuclear es responsabilidad de los Estados miembros.
Muchas gracias, señor Comisario, por esta información tan útil.
El siguiente punto es la pregunta oral a la Comisión sobre la seguridad alimentaria.
Mi grupo no puede aceptar esta reducción del presupuesto.
Debemos defender los derechos humanos en todos los países, grandes y pequeños.
¿Qué pasará con los trabajadores de este sector?
Creo que la reforma es necesaria para el futuro del sector pesquero.
Los Estados miembros deben hacer más para mejorar la eficiencia energética.
Señor Presidente, quisiera dar las gracias a la ponente por su excelente trabajo.
El transporte público es demasiado caro en muchas ciudades.
Hemos recibido muchas cartas de ciudadanos sobre esta cuestión.
El sector de la leche atraviesa una grave crisis.
Por lo tanto, no puedo votar a favor de este texto.
Los ciudadanos tienen derecho a saber quién toma las decisiones.
La Comisión propone un aumento de 50 millones de euros.
¿Hay alguna objeción a esta enmienda oral?
Necesitamos controles más estrictos en nuestros puertos.
La lucha contra la pobreza es una prioridad para la Unión Europea.
He votado en contra de la enmienda porque no es realista.
La política energética de Europa debe ser sostenible y competitiva.
Al mismo tiempo, debemos respetar el papel de los parlamentos nacionales.
La situación de los refugiados empeora cada día.
Está claro que necesitamos una nueva directiva sobre el tiempo de trabajo.
Los juguetes deben ser seguros para todos los niños.
¿Cuándo publicará la Comisión los resultados del estudio?
Lamentamos que el Consejo no haya aceptado el compromiso.
El informe pide más apoyo para los jóvenes agricultores.
Quisiera llamar su atención sobre la situación de los puertos.
La votación tendrá lugar hoy al final del debate.
Las pequeñas y medianas empresas crean la mayoría de los empleos en Europa.
No podemos apoyar un acuerdo que no respeta los derechos humanos.
Lamentablemente, los controles no funcionan en algunos Estados miembros.
Señor Comisario, ¿cuál es su opinión sobre esta propuesta?
La energía eólica desempeña un papel importante en mi región.
El Parlamento aprobó su posición en primera lectura en marzo.
Debemos gastar mejor el dinero de los contribuyentes.
El mar es un recurso que nos pertenece a todos.
Apoyo la idea de un salario mínimo en cada Estado miembro.
Esta es la tercera vez que debatimos este problema.
Las compañías aéreas deben respetar los derechos de los pasajeros.
Por supuesto, estamos dispuestos a negociar con el Consejo.
¿Cuántos empleos creará este programa en Europa?
La agricultura ecológica es buena para el medio ambiente y para la salud.
Señora Presidenta, esta resolución llega demasiado tarde.
Pedimos a la Comisión que revise las normas sobre las ayudas estatales.
Los defensores de los derechos humanos necesitan nuestro apoyo y nuestra protección.
El texto que votamos hoy es el resultado de largas negociaciones.
No creo que el mercado pueda resolver todos nuestros problemas.
El presupuesto europeo representa solo el 1 % de nuestra riqueza.
Nuestros pescadores respetan las normas, pero otras flotas no.
Queremos más transparencia en el mercado de la energía.
¿Ha consultado la Comisión a los sindicatos?
Además, debemos reforzar la cooperación entre las autoridades nacionales.
Las enmiendas del ponente son un paso en la dirección correcta.
Muchos consumidores no conocen sus derechos.
Les pido que voten en contra del apartado 14.
La red ferroviaria necesita más inversiones en los nuevos Estados miembros.
Estamos a favor de la reforma, pero no a cualquier precio.
La sesión se reanudará mañana a las 9.00 horas.
La violencia contra las mujeres es un problema en todos nuestros países.
Quisiera saber por qué la Comisión ha cambiado su posición.
Los pagos directos son esenciales para muchos agricultores.
Si el Consejo no cambia su posición, rechazaremos el presupuesto.
Tenemos que reducir el consumo de energía en los edificios públicos.
Esta directiva protege tanto a los trabajadores como a las empresas.
¿Por qué necesitamos una nueva agencia?
La Comisión de Pesca aprobó el informe por unanimidad.
Mi primer punto se refiere a la base jurídica de la propuesta.
La contaminación en nuestras ciudades es una amenaza para la salud pública.
Debemos escuchar a los ciudadanos y responder a sus preguntas.
Señor Presidente, estoy de acuerdo con muchos de mis colegas.
La Unión es el mayor donante de ayuda humanitaria del mundo.
Los precios de los alimentos han subido, pero los agricultores ganan menos.
Estoy seguro de que encontraremos una solución antes de finales de año.
La Comisión examinará atentamente todas las enmiendas.
¿Puede la Comisión garantizar que estos productos son seguros?
La formación es la mejor manera de luchar contra el desempleo.
Compartimos los objetivos del informe, pero no sus conclusiones.
Los pequeños buques no son responsables de esta crisis.
Hoy enviamos un mensaje claro al Consejo.
Las islas dependen del transporte marítimo y del transporte aéreo.
Quisiera felicitar al ponente por un informe muy equilibrado.
Las sanciones no deben afectar a la población civil.
No hay acuerdo entre los grupos políticos sobre este punto.
Necesitamos solidaridad entre los Estados miembros en caso de crisis.
La Presidencia ha hecho un gran esfuerzo para alcanzar un acuerdo.
¿Es justo que las grandes empresas reciban la mayor parte de la ayuda?
Por ejemplo, la calidad del agua ha mejorado en muchas regiones.
Acojo con satisfacción esta iniciativa y votaré a favor.
Los accidentes de trabajo todavía son demasiado frecuentes en este sector.
El Reglamento es muy claro en este punto.
Debemos garantizar el acceso a la energía para todas las familias.
El comercio con los países en desarrollo debe ser justo.
No es un informe perfecto, pero merece nuestro apoyo.
El Consejo debe explicar su decisión a esta Cámara.
La confianza de los consumidores es esencial para el crecimiento económico.
Seguiremos defendiendo los intereses de nuestros pescadores.
La resolución fue aprobada por 412 votos contra 96.
Para concluir, Europa necesita un presupuesto ambicioso y realista.
Espero con interés la respuesta de la Comisión.
Señora Presidenta, Señorías, el futuro de la agricultura está en nuestras manos.
El siguiente punto es el informe sobre los derechos de los pasajeros.
No podemos aceptar que los niños trabajen en estas fábricas.
¿Qué medidas tomará el Consejo contra la pesca ilegal?
He votado a favor del presupuesto porque apoya la investigación y la educación.
La Comisión debe garantizar una competencia leal en el mercado interior.
Nuestros ciudadanos están muy preocupados por los precios de la energía.
Esta enmienda no mejora el texto.
Debemos apoyar a las regiones que dependen del carbón.
La libertad de prensa está en peligro en ese país.
Quisiera dar las gracias al Consejo por su respuesta.
El transporte por carretera es responsable de una gran parte de las emisiones.
Mi grupo cree que la propuesta no va lo bastante lejos.
Los trabajadores tienen derecho a la información y a la consulta.
¿Cómo podemos reducir nuestra dependencia del petróleo?
La votación de este informe tendrá lugar el miércoles.
Necesitamos una política pesquera que proteja el medio ambiente.
Sin embargo, la Comisión no ha tomado ninguna medida concreta.
La reforma debe beneficiar a los pequeños agricultores y a las zonas rurales.
Señor Presidente, quisiera hacer una pregunta al Consejo.
Es importante que los consumidores puedan comparar los precios.
Los Estados miembros han reducido sus contribuciones al presupuesto.
Condenamos la pena de muerte en todos los casos.
Espero que este debate ayude a encontrar una solución.
¿Quién protegerá a los trabajadores si la empresa cierra?
La Comisión puede aceptar la mayoría de las enmiendas.
Las energías renovables son esenciales en la lucha contra el cambio climático.
Hemos presentado una propuesta de resolución sobre la situación de los refugiados.
En mi región, muchas familias dependen del sector pesquero.
Creo que el calendario es demasiado ambicioso.
El número de accidentes ha bajado un 10 % desde el año pasado.
Por eso necesitamos normas comunes sobre la seguridad alimentaria.
La posición del Consejo es inaceptable para mi grupo.
¿Está el ponente de acuerdo con esta enmienda oral?
Debemos invertir en educación, en formación y en investigación.
El Gobierno no ha respetado los resultados de las elecciones.
Los agricultores desempeñan un papel importante en la protección del medio ambiente.
En primer lugar, quisiera responder a las preguntas del ponente.
El mercado interior de la energía debe beneficiar a los consumidores.
No queremos una Europa con dos clases de trabajadores.
Este programa ha sido un gran éxito en las regiones más pobres.
Lamento que no tengamos más tiempo para este debate.
Los datos científicos muestran que las poblaciones de peces se están recuperando.
¿Por qué los Estados miembros no han aplicado estas normas?
Las personas con discapacidad deben tener acceso al transporte público.
Señora Presidenta, mi grupo votará en contra de la propuesta de resolución.
Pedimos al Gobierno que respete los derechos de las minorías.
El objetivo de la reforma es simplificar el sistema de pagos directos.
El Parlamento tiene la última palabra sobre el presupuesto.
Estoy de acuerdo con la Comisión, pero tengo dos preguntas.
La pobreza energética afecta a millones de ciudadanos europeos.
Debemos tener en cuenta los intereses de las pequeñas y medianas empresas.
Las nuevas normas entrarán en vigor dentro de dos años.
¿Puede el Consejo decirnos cuándo comenzarán las negociaciones?
Los consumidores tienen derecho a conocer el origen de sus alimentos.
Lamentablemente, nuestras enmiendas han sido rechazadas en comisión.
La crisis no debe ser una excusa para reducir los derechos sociales.
Quisiera subrayar la importancia de la seguridad marítima.
Creemos que la Unión debe hacer más por los países en desarrollo.
El orden del día del jueves ha sido aprobado.
Este acuerdo de pesca cuesta 36 millones de euros al año.
Señor Comisario, no ha respondido a mi pregunta.
Es hora de reformar la política agrícola común.
Apoyamos la lucha contra el fraude y la corrupción.
¿Cuál es el coste de esta directiva para las pequeñas empresas?
Europa necesita redes de transporte modernas y eficientes.
Me alegro de que el Consejo esté hoy aquí.
El diálogo sobre los derechos humanos no ha producido resultados.
En segundo lugar, los Estados miembros deben mejorar sus controles.
Todos queremos una energía segura, limpia y barata.
La Comisión de Empleo ha adoptado una posición muy clara.
No puedo aceptar las cifras de la Comisión sobre el desempleo.
Los pescadores deben participar en las decisiones que les afectan.
Señor Presidente, este es un buen día para los consumidores europeos.
¿Hay suficiente dinero en el presupuesto para estas medidas?
Esperamos que los Estados miembros apliquen la directiva lo antes posible.
Las inundaciones han causado graves daños a la agricultura.
Por último, no debemos olvidar a los presos políticos.
El informe propone medidas concretas para mejorar la seguridad vial.
Me he abstenido porque el texto no es claro.
El crecimiento económico no es posible sin inversiones.
Estamos dispuestos a apoyar el compromiso en segunda lectura.
Los jóvenes necesitan empleos estables y salarios justos.
¿Cuándo recibirán los agricultores la ayuda?
La Comisión está trabajando en una nueva estrategia para la eficiencia energética.
Como saben, el Parlamento siempre ha apoyado este programa.
Debemos reforzar la protección de los datos personales.
Las cuotas para el próximo año son demasiado bajas para nuestra flota.
En nombre de la Comisión, quisiera dar las gracias al Parlamento por su apoyo.
Esta es una cuestión de justicia y solidaridad.
Las autoridades deben garantizar la seguridad de los periodistas.
No estoy de acuerdo con las conclusiones de este informe.
Necesitamos mejores conexiones entre los puertos y la red ferroviaria.
¿Qué piensa hacer la Comisión respecto al desempleo juvenil?
El ponente ha aceptado dos de nuestras enmiendas.
En los últimos años, el precio de la electricidad ha subido demasiado.
No podemos proteger a los consumidores sin controles eficaces.
Señora Presidenta, quisiera decir unas palabras sobre el orden del día.
Los fondos estructurales deben ayudar a crear empleo en las zonas rurales.
Seamos claros: este Parlamento no aceptará más retrasos.
El siguiente punto es el debate sobre el presupuesto para el próximo año.
Creo que la Unión Europea debe defender el Estado de Derecho.
Acogemos con satisfacción el informe sobre el futuro del sector pesquero.
¿Está la Comisión dispuesta a aumentar la ayuda a los agricultores?
Las condiciones de trabajo en este sector son inaceptables.
Mi grupo apoya las enmiendas de la Comisión de Transportes.
Debemos reducir las emisiones y, al mismo tiempo, proteger nuestra industria.
El Consejo todavía no ha tomado una decisión sobre esta propuesta.
He votado a favor de esta directiva porque mejora la protección de los consumidores.
Miles de refugiados necesitan ayuda humanitaria inmediatamente.
Señor Presidente, no podemos votar este texto hoy.
¿Cómo podemos explicar este presupuesto a los contribuyentes?
La política agrícola común debe garantizar precios justos.
Quisiera felicitar a la Comisión por esta iniciativa.
Necesitamos más cooperación en la lucha contra la pesca ilegal.
En mi opinión, el transporte ferroviario debe ser una prioridad.
El reglamento no protege la salud de los trabajadores.
La seguridad del suministro es un problema para muchos Estados miembros.
Pedimos al Consejo que acepte nuestras enmiendas.
¿Por qué no menciona el informe los derechos de las mujeres?
La Comisión presentará una nueva propuesta en marzo.
Estoy muy preocupado por la situación de los jóvenes agricultores.
Nuestros ciudadanos quieren productos seguros e información clara.
Por lo tanto, debemos trabajar juntos con las autoridades nacionales.
El debate sobre los derechos humanos tendrá lugar esta tarde.
Hemos alcanzado un buen compromiso sobre la financiación del programa.
Esta decisión tendrá graves consecuencias para las regiones costeras.
Señor Comisario, ¿cuándo presentará el informe sobre la seguridad nuclear?
Espero que mis colegas apoyen esta enmienda.
La Unión Europea debe respetar sus propias normas.
Muchos conductores no conocen las nuevas normas sobre el tiempo de trabajo.
Creemos que el presupuesto para el desarrollo rural no es suficiente.
Está claro que las sanciones no han alcanzado sus objetivos.
Señora Presidenta, apoyo el informe y felicito a la ponente.
¿Quién va a pagar las nuevas redes energéticas?
Los sindicatos no están de acuerdo con esta reforma.
Debemos mejorar la calidad de los servicios públicos.
Por estas razones, mi grupo votará en contra del acuerdo.
El futuro de nuestros pescadores depende de esta decisión.
Quisiera conocer la opinión del Consejo sobre la enmienda 7.
La seguridad alimentaria debe estar en el centro de nuestra política agrícola.
No podemos esperar otra crisis para actuar.
El Parlamento quiere aumentar el presupuesto en 200 millones de euros.
¿Está la Comisión de acuerdo con las conclusiones del estudio?
El transporte aéreo también debe participar en la lucha contra el cambio climático.
Lamento que la Comisión haya retirado su propuesta.
La situación de las minorías ha mejorado, pero todavía queda mucho por hacer.
Queremos los mismos derechos para todos los trabajadores europeos.
Señorías, les pido que apoyen este informe.
Los Estados miembros deben invertir más en el transporte público.
Esta resolución es un mensaje claro a la comunidad internacional.
Por supuesto, los consumidores también tienen una responsabilidad.
¿Qué ha hecho el Consejo desde el año pasado?
Necesitamos normas claras y sencillas para el sector pesquero.
Comparto la preocupación de la Comisión por el precio del gas.
La Comisión de Agricultura ha presentado 40 enmiendas a la propuesta.
Señor Presidente, la libertad de expresión es la base de la democracia.
No debemos olvidar el papel de los interlocutores sociales.
Las negociaciones sobre el presupuesto continuarán la próxima semana.
He votado en contra de este reglamento porque no ayuda a los pequeños agricultores.
Los pasajeros no pueden pagar por los errores de las compañías aéreas.
¿Puede la Comisión explicar estas cifras al Parlamento?
La eficiencia energética reducirá las facturas de millones de familias.
Sin embargo, tengo algunas dudas sobre la base jurídica.
Mañana votaremos a favor del acuerdo de pesca.
La Unión debe apoyar a la sociedad civil en ese país.
Es inaceptable que las mujeres ganen menos que los hombres.
Mi último punto se refiere a la protección de los niños.
El sistema actual es demasiado complicado y demasiado caro.
Pedimos a la Comisión que publique los datos antes de la votación.
¿Necesitamos realmente un nuevo reglamento sobre esta cuestión?
La agricultura es muy importante para la economía de mi país.
Quisiera dar las gracias a la Comisión de Presupuestos por su trabajo.
La directiva garantiza un alto nivel de seguridad para los pasajeros.
Si queremos resultados, debemos aumentar los recursos.
Señora Presidenta, los trabajadores de mi región necesitan nuestra ayuda.
La propuesta del Consejo no es un paso en la dirección correcta.
Estamos muy preocupados por la violencia contra los periodistas.
Además, el informe pide más transparencia en los precios de los alimentos.
¿Cuántos Estados miembros han aplicado el reglamento?
Creo que las energías renovables son la mejor solución para las islas.
La reforma de la política pesquera común no puede esperar.
Debemos encontrar un equilibrio entre la competencia y los servicios públicos.
La enmienda 18 ha sido retirada por el ponente.
Los ciudadanos de Europa esperan una respuesta clara de este Parlamento.
Como ha dicho el Comisario, la situación es muy difícil.
Seguiremos defendiendo los derechos humanos en todo el mundo.
La Comisión y los Estados miembros deben actuar antes del verano.
¿Por qué no podemos alcanzar un acuerdo hoy?
Estoy seguro de que este informe mejorará la vida de muchos ciudadanos.
Las pequeñas empresas necesitan acceso al crédito y al mercado interior.
Por eso hemos presentado una enmienda sobre la protección del medio ambiente.
Para concluir, espero que el Consejo escuche al Parlamento.
Muchas gracias, señora Presidenta, y gracias a todos mis colegas.
El debate queda cerrado y la votación tendrá lugar mañana.
Debemos proteger los derechos de los consumidores en el mercado de la energía.
La Comisión todavía no ha respondido a las preguntas del ponente.
¿Está el Consejo dispuesto a aumentar el presupuesto para la ayuda humanitaria?
Creo que los agricultores y los pescadores merecen nuestro apoyo.
Señor Presidente, mi grupo acoge con satisfacción este acuerdo.
Es importante que los Estados miembros respeten el calendario.
Necesitamos una política de transportes para el futuro.
